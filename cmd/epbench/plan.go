package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/spf13/pflag"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/internal/wire"
)

func init() {
	register(command{
		name: "plan", operands: []string{"LOAD"}, order: 25, define: definePlan,
		summary: "Place experts so that a recorded load is even",
		details: `LOAD is counts or a trace, as --routing of epbench run takes them. Each of its layers gets a table of its own.
The balance is the busiest rank's load over the mean, under the default placement and then under the plan.
The file of --out is for epbench run --placement, ep.ReadPlacementFile in Go, and epmesh.PlacementFile in Python.
`,
	})
}

type planFlags struct {
	bench.PlanSpec
	hosts, model, out string
	topK              int
	layer             layerFlag
	flags             *pflag.FlagSet
}

func definePlan(flags *pflag.FlagSet) action {
	p := &planFlags{flags: flags}
	flags.IntVar(&p.Ranks, "ranks", 0, "place experts on `N` ranks (required)")
	flags.StringVar(&p.hosts, "hosts", "1", "`N` hosts with as many consecutive ranks each, or every rank's host, such as a,a,b; replicas go to different hosts")
	flags.IntVar(&p.Spare, "spare", 0, "`N` further slots over all ranks, for replicas of a layer's busiest experts")
	flags.IntVar(&p.Replicas, "replicas", 1, "place each expert on at least `N` ranks")
	flags.StringVar(&p.Current, "current", "", "start from the placement in this `FILE`, and move few experts; it gives the defaults of --replicas and --spare")
	flags.StringVar(&p.out, "out", "", "write the placement to `FILE`, as JSON")
	flags.Var(&p.layer, "layer", "plan only layer `N`, or a list of layers")
	flags.IntVar(&p.Experts, "experts", 0, "`N` experts in a layer, if LOAD does not say")
	flags.IntVar(&p.topK, "topk", 0, "`N` slots for each token, if LOAD has ids without their shape")
	flags.StringVar(&p.model, "model", "", "take those two from a Hugging Face config.json, or from a model's `NAME`")
	asJSON := addJSONFlag(flags)
	return func(ctx context.Context, operands []string) error {
		p.Routing = operands[0]
		loads, notes, err := p.resolve()
		if err != nil {
			return err
		}
		report, file, err := bench.Plan(ctx, p.PlanSpec, loads)
		if err != nil {
			return err
		}
		if report.Out, report.Notes = p.out, append(report.Notes, notes...); p.out != "" {
			text, err := file.MarshalJSON()
			if err == nil {
				err = renameio.WriteFile(p.out, text, 0o666)
			}
			if err != nil {
				return err
			}
		}
		return emit(*asJSON, report, report.Notes, func(w io.Writer) { printPlan(w, &report) })
	}
}

// resolve completes the spec, and reads the load.
func (p *planFlags) resolve() (loads []workload.Load, notes []string, err error) {
	if err := p.resolveFlags(); err != nil {
		return nil, nil, err
	}
	routing, err := workload.LoadRoutingFor(p.Routing, workload.Shape{Experts: p.Experts, TopK: p.topK})
	if err != nil {
		return nil, nil, usage.Mark(err)
	}
	layers := routing.Layers()
	if err := p.layer.check(layers, p.Routing); err != nil {
		return nil, nil, err
	}
	if p.layer.numbers != nil {
		layers = p.layer.numbers
	}
	if routing, err = routing.Pick(layers); err != nil {
		return nil, nil, usage.Mark(err)
	}
	if p.flags.Changed("current") {
		if err := p.resolveCurrent(routing); err != nil {
			return nil, nil, err
		}
	}
	if notes = routing.Notes(); p.Experts == 0 {
		if p.Experts = routing.Implied().Experts; !routing.StatesExperts() {
			notes = append(notes, fmt.Sprintf("the file does not say how many experts there are, so the plan is for the %d that its ids need: "+
				"give --experts or --model if there are more", p.Experts))
		}
	}
	loads, err = routing.Loads(p.Experts)
	return loads, notes, usage.Mark(err)
}

// resolveCurrent reads the placement in use, and takes from it what neither the flags nor the load give.
func (p *planFlags) resolveCurrent(routing *workload.Routing) (err error) {
	if p.CurrentFile, err = bench.ReadPlacement(p.Current); err != nil {
		return err
	}
	if !routing.StatesExperts() {
		p.Experts = cmp.Or(p.Experts, p.CurrentFile.Experts)
	}
	if p.CurrentFile.Ranks != p.Ranks || p.CurrentFile.Experts != cmp.Or(p.Experts, routing.Implied().Experts) {
		return nil // bench.Plan refuses it
	}
	fewestReplicas, mostSlots := p.Ranks, 0
	for _, table := range p.CurrentFile.Tables {
		mostSlots = max(mostSlots, len(slices.Concat(table...)))
		for _, holders := range table {
			fewestReplicas = min(fewestReplicas, len(holders))
		}
	}
	if !p.flags.Changed("replicas") {
		p.Replicas = fewestReplicas
	}
	if !p.flags.Changed("spare") && !p.flags.Changed("replicas") {
		p.Spare = mostSlots - p.CurrentFile.Experts*p.Replicas
	}
	return nil
}

func (p *planFlags) resolveFlags() (err error) {
	switch {
	case workload.IsGenerated(p.Routing):
		return usage.Errorf("plan needs a recorded load, and %s is not a file of counts or a trace", p.Routing)
	case p.flags.Changed("out") && p.out == "":
		return usage.Errorf("--out is empty: name a file, or leave it out")
	case !p.flags.Changed("ranks"):
		return usage.Errorf("plan needs --ranks N")
	case p.Ranks < 1 || p.Ranks > wire.MaxRanks:
		return usage.Errorf("--ranks is %d, outside 1..%d", p.Ranks, wire.MaxRanks)
	case p.flags.Changed("experts") && (p.Experts < 1 || p.Experts > wire.MaxExperts):
		return usage.Errorf("--experts is %d, outside 1..%d", p.Experts, wire.MaxExperts)
	case p.flags.Changed("topk") && (p.topK < 1 || p.topK > wire.MaxTopK):
		return usage.Errorf("--topk is %d, outside 1..%d", p.topK, wire.MaxTopK)
	}
	if p.flags.Changed("model") {
		model, err := loadModel(p.model, workload.Shape{Hidden: 1, Experts: p.Experts, TopK: p.topK}) // any width will do
		if err != nil {
			return err
		}
		p.Experts, p.topK = model.Experts, model.TopK
	}
	if p.Hosts, err = hostsOf(p.hosts, p.Ranks); err != nil || !p.flags.Changed("out") {
		return err
	}
	in, _ := workload.SplitPart(p.Routing)
	if load, err := os.Stat(in); err == nil {
		if out, err := os.Stat(p.out); err == nil && os.SameFile(load, out) {
			return usage.Errorf("--out %s is the load's own file: name another", p.out)
		}
	}
	return bench.CheckWritable("--out", p.out)
}

// hostsOf returns each rank's host, from their number or their names.
func hostsOf(text string, ranks int) ([]string, error) {
	count, err := strconv.Atoi(text)
	if err != nil {
		hosts := strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
		if len(hosts) != ranks {
			return nil, usage.Errorf("--hosts has %s but there are %s: name every rank's host, or give the number of hosts",
				bench.Count(len(hosts), "name"), bench.Count(ranks, "rank"))
		}
		return hosts, nil
	}
	if count < 1 || ranks%count != 0 {
		return nil, usage.Errorf("--hosts is %d, which does not divide %s: give a number that does, or every rank's host, such as a,a,b", count, bench.Count(ranks, "rank"))
	}
	hosts := make([]string, ranks)
	for rank := range hosts {
		hosts[rank] = strconv.Itoa(rank / (ranks / count))
	}
	return hosts, nil
}

func printPlan(w io.Writer, r *bench.PlanReport) {
	hosts := len(slices.Compact(slices.Sorted(slices.Values(r.Hosts))))
	field(w, "load", "%s: %s in %s", r.Routing, bench.Count(r.Experts, "expert"), bench.Count(len(r.Layers), "layer"))
	field(w, "ranks", "%d on %s, with up to %s each", r.Ranks, bench.Count(hosts, "host"), bench.Count(r.MaxLocalExperts, "expert"))
	field(w, "replicas", "%d of each expert, and %d spare", r.Replicas, r.Spare)
	field(w, "balance", "the busiest one's load over the mean, before with %s", cmp.Or(r.Current, "the default placement"))

	row := func(name string, l bench.LayerPlan) []string {
		return []string{name, figure(l.Before.Rank), figure(l.After.Rank), figure(l.Before.Host), figure(l.After.Host), strconv.Itoa(l.Moved)}
	}
	rows := [][]string{{"layer", "rank before", "rank after", "host before", "host after", "moved experts"}}
	for _, l := range r.Layers {
		if l.Layer != nil {
			rows = append(rows, row(strconv.Itoa(*l.Layer), l))
		}
	}
	if len(rows) != 2 {
		rows = append(rows, row("all", r.LayerPlan))
	}
	for i := range rows {
		if hosts == 1 {
			rows[i] = slices.Delete(rows[i], 3, 5)
		}
	}
	fmt.Fprintln(w)
	table(w, rows)
	fmt.Fprintln(w)
	field(w, "wrote", "%s", cmp.Or(r.Out, "nothing: --out FILE keeps the placement"))
}
