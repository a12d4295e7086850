// Moe runs layer 0's mixture-of-experts block of a Hugging Face Qwen3-MoE checkpoint, with the experts
// spread over several processes of this host.
//
//	go run ./examples/moe --model DIR --input FILE --out FILE --ranks N
//
// The input is a safetensors file with a tensor x of [..., hidden], in BF16, F16 or F32. The router sees x as
// it is, and the experts see it in BF16. The output has y, in BF16 and of the same shape. It is the same to
// the bit for any number of ranks.
//
// The loop to copy is in serve.go, and rank.go opens its group. The rest stands in for an engine.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/examples/safetensors"
)

// badInput is an error in the arguments or the files that they name. Its exit status is 2.
type badInput struct{ error }

func main() {
	model := flag.String("model", "", "the `directory` of a Qwen3-MoE checkpoint")
	input := flag.String("input", "", "a safetensors `file` with the tokens, x")
	out := flag.String("out", "", "the safetensors `file` to write the result to, as y")
	ranks := flag.Int("ranks", 2, "the number of processes")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, *model, *input, *out, *ranks)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "moe:", err)
		if errors.As(err, &badInput{}) {
			os.Exit(2)
		}
		os.Exit(1)
	}
}

func run(ctx context.Context, modelDir, inputPath, outPath string, ranks int) error {
	if modelDir == "" || inputPath == "" || outPath == "" || flag.NArg() > 0 {
		return badInput{errors.New("usage: moe --model DIR --input FILE --out FILE [--ranks N]")}
	}
	m, err := openModel(modelDir)
	if err != nil {
		return badInput{fmt.Errorf("--model %s: %w", modelDir, err)}
	}
	defer m.file.Close()
	file, err := safetensors.Open(inputPath)
	if err != nil {
		return badInput{fmt.Errorf("--input: %w", err)}
	}
	defer file.Close()
	x, err := findInput(file, m.Hidden)
	if err != nil {
		return badInput{fmt.Errorf("--input %s: %w", inputPath, err)}
	}
	if _, isRank := os.LookupEnv(rankVariable); isRank {
		return beRank(ctx, m, x, ranks)
	}

	if _, err := ep.SizeOf(ep.Config{Experts: m.Experts, TopK: m.TopK, Hidden: m.Hidden, MaxTokens: 1}, ranks); err != nil {
		return badInput{err}
	}
	if _, err := os.Stat(filepath.Dir(outPath)); err != nil {
		return badInput{fmt.Errorf("--out: %w", err)}
	}
	if stat, err := os.Stat(outPath); err == nil && stat.IsDir() {
		return badInput{fmt.Errorf("--out: %s is a directory: name a file", outPath)}
	}
	y, err := launch(ctx, os.Args[1:], ranks)
	if err != nil {
		return err
	}
	return safetensors.Write(outPath, []safetensors.Tensor{{Name: "y", DType: "BF16", Shape: x.Shape, Data: y}})
}
