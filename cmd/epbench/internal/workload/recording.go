package workload

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/textfile"
)

// recording gathers what a routing's files hold. Rows of topk_ids come before routed experts, and those before counts.
type recording struct {
	part  string // names the counts to take, where a file has several sets
	given Shape
	// ownCountIgnored is set where the file is wrong about its number of experts, and a flag gives that.
	ownCountIgnored bool

	rows      trace // of topk_ids, in the file's order
	rowLayers []int // of each of those tokens
	skipsRows bool  // while a value is searched only for what it says of the shape
	traces    map[int]*trace
	sets      map[string]*countSet // by their keys in the file

	experts       int    // as the file states
	expertsKey    string // that states it
	leastExperts  int
	topK          int // as the file states
	bareLists     int
	sawEmptyField bool // a routed_experts that is null
	notes         []string
}

// Engines write these files into one folder, and each holds a part of the counts.
var (
	trtllmCounts = regexp.MustCompile(`^rank\d+\.safetensors$`)
	sglangCounts = regexp.MustCompile(`^expert_distribution_.*\.(csv|pt)$`)
)

const trtllmMeta = "meta_info.json"

// readPath reads a file, or the files that an engine has left in a folder.
func (r *recording) readPath(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return errors.Unwrap(err)
	}
	folder, names := filepath.Dir(path), []string{filepath.Base(path)}
	if info.IsDir() {
		folder = path
	}
	if info.IsDir() || names[0] == trtllmMeta {
		if names, err = partsIn(folder); err != nil {
			return err
		}
	}
	if _, err := os.Stat(filepath.Join(folder, trtllmMeta)); err == nil && trtllmCounts.MatchString(names[0]) {
		names = append(names, trtllmMeta)
	}
	for _, name := range names {
		if err := r.readFile(filepath.Join(folder, name)); err != nil && name != filepath.Base(path) {
			return fmt.Errorf("%s: %w", name, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func partsIn(folder string) (names []string, err error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	for _, entry := range entries {
		if trtllmCounts.MatchString(entry.Name()) || sglangCounts.MatchString(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	if names == nil {
		return nil, errors.New("the folder has neither TensorRT-LLM's rankN.safetensors nor SGLang's expert_distribution_ files: name one file")
	}
	return names, nil
}

// serverEvents is the framing of a response that was streamed.
var serverEvents = regexp.MustCompile(`(?m)^data: *(\[DONE\])?`)

func (r *recording) readFile(path string) error {
	see := func(value any) error {
		if err := r.addRows(value, NoLayer, 0); err != nil || len(r.rows.ids) > 0 {
			return err
		}
		return r.addValue(value, 0)
	}
	text, err := textfile.Read(path)
	switch {
	case errors.Is(err, textfile.Safetensors):
		return withSafetensors(path, see)
	case errors.Is(err, textfile.Zip):
		return withArchive(path, see)
	case errors.Is(err, textfile.NumPy):
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return see(tensor{func() (array, error) { return decodeNumPy(data) }})
	case errors.Is(err, textfile.Pickle):
		return fmt.Errorf("%w: load it in Python, and save it with json.dump or torch.save", err)
	case err != nil:
		return err
	}

	start, hasRows := bytes.TrimSpace(text), bytes.Contains(text, []byte(idsKey)) || bytes.Contains(text, []byte(otherIDsKey))
	if bytes.HasPrefix(start, []byte("data:")) {
		text = serverEvents.ReplaceAll(text, nil)
	} else if start[0] != '[' && start[0] != '{' && !bytes.Contains(text, []byte(idsKey+`":`)) {
		return r.addCSV(text)
	}
	if hasRows {
		if err := r.addTextRows(text); err != nil || len(r.rows.ids) > 0 {
			return err
		}
	}
	return decodeEach(text, r.addValue)
}

var (
	expertsKeys = []string{
		"num_logical_experts", "n_routed_experts", "num_routed_experts", "global_num_experts", "num_experts", "n_experts",
		"moe_num_experts", "experts",
	}
	topKKeys = []string{"num_experts_per_token", "num_experts_per_tok", "top_k", "topk"}
)

// ownCountError is a number of experts in a file that the rest of the file contradicts.
type ownCountError struct{ error }

// noteShape takes the number of experts and the top-k from an object that states them.
func (r *recording) noteShape(object map[string]any) error {
	for _, key := range topKKeys {
		if topK, ok := integer(object[key], 1, maxTopK); ok {
			r.topK = cmp.Or(r.topK, topK)
		}
	}
	// In a model's config this is all of them, but in an engine it is one rank's.
	if local, ok := integer(object["num_local_experts"], 1, maxExperts); ok {
		r.leastExperts = max(r.leastExperts, local)
	}
	if gains, ok := object["expert_gain"].(tensor); ok { // a replay file has one for each expert
		if a, err := gains.read(); err == nil && len(a.values) <= maxExperts {
			r.leastExperts = max(r.leastExperts, len(a.values))
		}
	}
	for _, key := range expertsKeys {
		value := object[key]
		if text, quoted := value.(string); quoted {
			value = json.Number(text)
		}
		// Engines write 0 or -1 for a number that they do not know, and a row's own experts are not all there are.
		if n, ok := number(value); !ok || n <= 0 || key == "experts" && idsIn(object) != nil || r.ownCountIgnored {
			continue
		}
		experts, ok := integer(value, 1, maxExperts)
		switch {
		case !ok:
			return ownCountError{fmt.Errorf("%s is %s but must be a whole number in 1..%d", key, show(value), maxExperts)}
		case r.experts != 0 && experts != r.experts:
			return ownCountError{fmt.Errorf("%s is %d but an earlier %s is %d", key, experts, r.expertsKey, r.experts)}
		}
		r.experts, r.expertsKey = experts, key
		break
	}
	return nil
}

func sortedKeys[K cmp.Ordered, V any](object map[K]V) []K { return slices.Sorted(maps.Keys(object)) }

// finish returns the routing that has been gathered.
func (r *recording) finish(name string) (*Routing, error) {
	routing := &Routing{name: name, experts: r.experts, leastExperts: r.leastExperts, topK: r.topK}
	var empty []int
	if len(r.rows.ids) > 0 {
		r.splitRows()
		if len(r.traces) > 1 {
			routing.mixed = &r.rows
		}
	} else {
		empty = r.dropUnrouted()
	}
	for _, number := range sortedKeys(r.traces) {
		t := r.traces[number]
		if r.experts != 0 {
			if err := t.checkIDs(r.experts, fmt.Sprintf("the file's %s is %d", r.expertsKey, r.experts)); err != nil {
				return nil, ownCountError{err}
			}
		}
		routing.layers = append(routing.layers, recordedLayer{number: number, trace: t})
		routing.topK, routing.leastExperts = t.topK, max(routing.leastExperts, int(t.highest)+1, t.topK)
	}
	if routing.layers == nil {
		var err error
		if empty, err = r.finishCounts(routing); err != nil {
			return nil, err
		}
	} else if r.part != "" {
		return nil, fmt.Errorf("it is a trace, and only counts have parts: leave out #%s", r.part)
	}
	if routing.notes = r.notes; empty != nil {
		routing.notes = append(routing.notes, fmt.Sprintf("no token was routed in %s, as in a dense layer, so the routing leaves that out", DescribeLayers(empty)))
	}
	return routing, nil
}
