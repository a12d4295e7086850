package main

import (
	"os"
	"time"

	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
)

// The groups of flags in this file are shared by the subcommands. A subcommand that wants one of these
// flags in another form, such as a list, defines its own first, and the group then leaves it out.

func addGroup(flags *pflag.FlagSet, define func(*pflag.FlagSet)) {
	group := pflag.NewFlagSet("", pflag.ContinueOnError)
	group.SortFlags = false
	define(group)
	flags.AddFlagSet(group)
}

// setupFlags say where and how the ranks run.
type setupFlags struct {
	harness.Setup
	bind  string
	flags *pflag.FlagSet
}

func addSetupFlags(flags *pflag.FlagSet) *setupFlags {
	s := &setupFlags{Setup: harness.Setup{Transport: "auto", Window: "auto"}, bind: "auto", flags: flags}
	addGroup(flags, func(f *pflag.FlagSet) {
		f.IntVar(&s.Ranks, "ranks", 2, "start `N` ranks on this host, on loopback and shared memory only")
		choiceVar(f, &s.Transport, "transport", harness.Transports, "how bytes travel")
		f.IntVar(&s.Workers, "workers", 1, "`N` UCX workers for each rank")
		f.IntVar(&s.Channels, "channels", 1, "`N` endpoints from each worker to each peer")
		f.DurationVar(&s.Timeout, "timeout", 30*time.Second, "how long to wait for a peer")
		choiceVar(f, &s.Device, "device", harness.Devices, "where kernels run, by default on a GPU if there is one")
		choiceVar(f, &s.Window, "window", []string{"auto", "host", "device"}, "the memory of a GPU's window")
		f.IntVar(&s.Multiprocessors, "multiprocessors", 0, "use at most `N` of a GPU's multiprocessors")
		f.IntVar(&s.Threads, "threads", 1, "`N` threads for each rank's CPU kernels")
		choiceVar(f, &s.bind, "bind", []string{"auto", "none"},
			"pin each rank to the CPUs nearest its GPU, or else to its own share of them")
		f.StringVar(&s.Store, "store", "", "be one rank, which finds the others in `dir:PATH` or etcd://HOST:PORT[,HOST:PORT] and is numbered by "+
			"RANK and WORLD_SIZE, or by mpirun's or Slurm's variables; the job's secret, if any, is in "+harness.SecretVariable)
		f.StringVar(&s.Job, "job", "", "the job's `NAME` in the store")
		f.StringVar(&s.NetDevices, "net-devices", "", "with --store, the `LIST` of network devices to use and to spread the channels over, such as mlx5_0:1 or eth0,eth1")
		f.StringVar(&s.Etcd.CA, "etcd-ca", "", "the PEM `FILE` of the authority that signed etcd's certificate")
		f.StringVar(&s.Etcd.Cert, "etcd-cert", "", "the PEM `FILE` of a client certificate for etcd")
		f.StringVar(&s.Etcd.Key, "etcd-key", "", "the PEM `FILE` of that certificate's key")
		f.StringVar(&s.Etcd.User, "etcd-user", "", "the `NAME` of an etcd user, whose password is in "+harness.PasswordVariable)
		f.BoolVarP(&s.Verbose, "verbose", "v", false, "log connections and UCX's messages")
	})
	return s
}

func (s *setupFlags) resolve() (harness.Setup, error) {
	setup := s.Setup
	if text := harness.NoStoreNotice(os.LookupEnv); text != "" && setup.Store == "" {
		notice("warning: %s", text)
	}
	if err := setup.Resolve(); err != nil {
		return setup, err
	}
	setup.Bind = s.bind == "auto"
	if s.flags.Changed("ranks") && s.Ranks != setup.Ranks {
		return setup, usage.Errorf("--ranks is %d but the launcher's variables say %d: with --store, leave it out", s.Ranks, setup.Ranks)
	}
	return setup, nil
}

// addFormatFlags adds the options of a layer that do not depend on its shape.
func addFormatFlags(flags *pflag.FlagSet, o *layer.Options) {
	o.DType, o.Combine, o.CombineDType, o.Layout = "fp8", "exact", "bf16", "contiguous"
	addGroup(flags, func(f *pflag.FlagSet) {
		choiceVar(f, &o.DType, "dtype", layer.DTypes, "the form in which tokens travel")
		choiceVar(f, &o.Combine, "combine", layer.Combines, "where outputs are summed")
		choiceVar(f, &o.CombineDType, "combine-dtype", layer.CombineDTypes, "the form in which outputs come back")
		choiceVar(f, &o.Layout, "layout", layer.Layouts, "how received rows are arranged; per-token needs --combine local")
		f.IntVar(&o.Alignment, "alignment", 1, "start each expert's contiguous rows at a multiple of `N`")
		f.BoolVar(&o.Graph, "graph", false, "on a GPU, capture a round once and replay it")
		f.StringVar(&o.Ways, "ways", "", "fail, with the reason, unless the way to every peer is in this `LIST`, such as device,rma-direct")
	})
}

// addEngineFlags adds the ways of driving a layer, for the subcommands whose ranks all stay from start to end.
func addEngineFlags(flags *pflag.FlagSet, o *layer.Options, s *setupFlags) {
	flags.BoolVar(&s.Phased, "phased", false,
		"run all ranks in this process on one GPU, each half taken by every rank in turn on one stream; times are per rank")
	flags.BoolVar(&o.CopyOut, "copy-out", false, "have the experts write to a buffer of their own, and hand it over in each round")
	flags.IntVar(&o.ChunkTokens, "chunk-tokens", 0, "stream each batch through buffers sized for `N` tokens a rank")
}

var defaultShape = workload.Shape{Hidden: 7168, Experts: 256, TopK: 8}

// workloadFlags describe a layer and the batches that are generated for it.
type workloadFlags struct {
	bench.Workload
	model string
	layer layerFlag
	ranks *int // with addPlacementFlags
	flags *pflag.FlagSet
}

func addWorkloadFlags(flags *pflag.FlagSet) *workloadFlags {
	w := &workloadFlags{flags: flags}
	w.IDType = "int64"
	addGroup(flags, func(f *pflag.FlagSet) {
		f.IntVar(&w.Tokens, "tokens", 128, "`N` tokens on each rank")
		f.IntVar(&w.Hidden, "hidden", defaultShape.Hidden, "`N` values in a token")
		f.IntVar(&w.Experts, "experts", defaultShape.Experts, "`N` experts in the layer")
		f.IntVar(&w.TopK, "topk", defaultShape.TopK, "`N` slots for each token")
		choiceVar(f, &w.IDType, "topk-dtype", layer.IDTypes, "the type of expert ids")
		f.StringVar(&w.model, "model", "", "take the shape from a Hugging Face config.json, or from a model's `NAME`: "+list(workload.ModelNames()))
		f.StringVar(&w.Routing, "routing", "uniform", "uniform, skewed, or a `FILE` of counts by expert or a trace of ids, such as SGLang, vLLM and TensorRT-LLM write")
		f.Var(&w.layer, "layer", "play only layer `N` of that file, or a list of layers, or all; by default rounds rotate through them")
		f.BoolVar(&w.Uneven, "uneven", false, "give ranks different numbers of tokens, up to --tokens")
		f.Uint64Var(&w.Seed, "seed", 1, "the `N` from which tokens and routings follow")
	})
	addFormatFlags(flags, &w.Options)
	return w
}

// resolve settles the shape: from the flags that were given, then the model, the routing's file and the defaults.
func (w *workloadFlags) resolve() (bench.Workload, error) {
	given, err := givenShape(w.flags, workload.Shape{Hidden: w.Hidden, Experts: w.Experts, TopK: w.TopK}, w.model)
	if err != nil {
		return w.Workload, err
	}
	return w.resolveRouting(given)
}

// roundFlags say how many rounds are timed.
type roundFlags struct {
	iters, warmup int
	flags         *pflag.FlagSet
}

func addRoundFlags(flags *pflag.FlagSet, iters int) *roundFlags {
	r := &roundFlags{flags: flags}
	flags.IntVar(&r.iters, "iters", iters, "time `N` rounds")
	flags.IntVar(&r.warmup, "warmup", 2*bench.Routings, "first run `N` rounds, beside one for each routing")
	return r
}

// longBatch is the tokens beyond which a streamed batch gets fewer rounds by default, so that a run takes no longer.
const longBatch = 1024

// spec lowers the defaults for long batches, and for the simulator, whose rounds take long and whose times mean nothing.
func (r *roundFlags) spec(setup harness.Setup, w bench.Workload) bench.RunSpec {
	spec := bench.RunSpec{Workload: w, Iters: r.iters, Warmup: r.warmup}
	if w.ChunkTokens > 0 && w.Tokens > longBatch {
		if !r.flags.Changed("iters") {
			spec.Iters = max(spec.Iters*longBatch/w.Tokens, bench.Routings)
		}
		if !r.flags.Changed("warmup") {
			spec.Warmup = spec.Warmup * longBatch / w.Tokens
		}
	}
	if !r.flags.Changed("iters") {
		spec.Iters = max(spec.Iters, len(w.Layers))
	}
	if setup.Device == harness.Simulator && !r.flags.Changed("iters") {
		spec.Iters = bench.Routings
	}
	if setup.Device == harness.Simulator && !r.flags.Changed("warmup") {
		spec.Warmup = 0
	}
	return spec
}
