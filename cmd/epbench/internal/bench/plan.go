package bench

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
)

// PlanSpec is what Plan places, and where.
type PlanSpec struct {
	Routing  string   `json:"routing"`
	Experts  int      `json:"experts"`
	Ranks    int      `json:"ranks"`
	Hosts    []string `json:"hosts"` // of each rank
	Replicas int      `json:"replicas"`
	Spare    int      `json:"spare"`
	Current  string   `json:"current,omitempty"` // the path of the placement in use, if that is not the default one

	CurrentFile *ep.PlacementFile `json:"-"` // what Current holds
}

// Balance is the load of the busiest rank and of the busiest host over the mean, so 1 is the best.
// A host's load is that of its average rank. An expert's tokens count as spread evenly over its replicas.
type Balance struct {
	Rank float64 `json:"rank"`
	Host float64 `json:"host"`
}

// LayerPlan is what a plan does for one layer.
type LayerPlan struct {
	Layer  *int    `json:"layer,omitempty"`
	Before Balance `json:"before"`
	After  Balance `json:"after"`
	// Moved is the replicas that a rank holds after and not before.
	Moved int `json:"moved_experts"`
}

// PlanReport is the result of Plan. Its balances are the means of the layers', and Moved is their sum.
type PlanReport struct {
	Header
	PlanSpec
	LayerPlan
	MaxLocalExperts int         `json:"max_local_experts"`
	Layers          []LayerPlan `json:"layers"`
	Out             string      `json:"out,omitempty"`
	Notes           []string    `json:"notes"`
}

// Plan makes a table for each of the loads with ep.Replan. Other layers keep their tables of the current placement.
func Plan(ctx context.Context, spec PlanSpec, loads []workload.Load) (report PlanReport, file *ep.PlacementFile, err error) {
	before, err := spec.tablesBefore(loads)
	if err != nil {
		return report, nil, err
	}
	report = PlanReport{Header: NewHeader("plan"), PlanSpec: spec, Notes: []string{}}
	file = &ep.PlacementFile{Experts: spec.Experts, Ranks: spec.Ranks, Tables: map[int]ep.Table{}}
	if spec.CurrentFile != nil {
		maps.Copy(file.Tables, spec.CurrentFile.Tables)
	}
	var worse []int
	for i, load := range loads {
		after, err := spec.replan(load.Counts, before[i])
		if err = cmp.Or(context.Cause(ctx), err); err != nil {
			return report, nil, err
		}
		layer := LayerPlan{Before: spec.balance(before[i], load.Counts), After: spec.balance(after, load.Counts), Moved: moved(before[i], after)}
		key := ep.EveryLayer
		if load.Layer != workload.NoLayer {
			key, layer.Layer = load.Layer, &load.Layer
		}
		if layer.After.Rank > layer.Before.Rank+0.005 {
			worse = append(worse, load.Layer)
		}
		file.Tables[key] = after
		report.add(layer, len(loads))
	}
	report.MaxLocalExperts = file.MaxLocalExperts()
	report.Notes = append(report.Notes, spec.notes(loads, file, worse)...)
	return report, file, nil
}

func (r *PlanReport) add(layer LayerPlan, layers int) {
	r.Layers, r.Moved = append(r.Layers, layer), r.Moved+layer.Moved
	for mean, of := range map[*Balance]Balance{&r.Before: layer.Before, &r.After: layer.After} {
		mean.Rank += of.Rank / float64(layers)
		mean.Host += of.Host / float64(layers)
	}
}

// tablesBefore checks the spec, and returns the table that each load has now.
func (s PlanSpec) tablesBefore(loads []workload.Load) ([]ep.Table, error) {
	if err := checkReplicas(s.Replicas, s.Ranks); err != nil {
		return nil, err
	}
	if room := s.Experts * (s.Ranks - s.Replicas); s.Spare < 0 || s.Spare > room {
		return nil, usage.Errorf("--spare is %d, outside 0..%d, which would put every expert on every rank", s.Spare, room)
	}
	if s.Current == "" {
		return slices.Repeat([]ep.Table{ep.SpreadTable(s.Experts, upTo(s.Ranks), 1)}, len(loads)), nil
	}
	layers := make([]int, len(loads))
	for i, load := range loads {
		layers[i] = load.Layer
	}
	return tablesOf(s.CurrentFile, s.Current, layers, s.Experts, s.Ranks)
}

func (s PlanSpec) replan(counts []float64, before ep.Table) (ep.Table, error) {
	request := ep.PlanRequest{Load: make([]uint64, len(counts)), Ranks: upTo(s.Ranks), Hosts: s.Hosts, MinReplicas: s.Replicas, Spare: s.Spare}
	// Counts may be fractions. A power of two brings them to the planner's whole numbers without changing their ratios.
	_, exponent := math.Frexp(slices.Max(counts))
	for expert, count := range counts {
		request.Load[expert] = uint64(math.Ldexp(count, 53-exponent))
	}
	if s.Current != "" {
		request.Current, request.Rebalance = before, true
	}
	after, err := ep.Replan(request)
	if err == nil && s.Current == "" && s.Replicas == 1 && s.Spare == 0 && s.balance(before, counts).Rank <= s.balance(after, counts).Rank {
		return before, nil // nothing is gained by moving
	}
	return after, err
}

func (s PlanSpec) balance(table ep.Table, counts []float64) (b Balance) {
	byRank, total := make([]float64, s.Ranks), 0.0
	for expert, holders := range table {
		for _, rank := range holders {
			byRank[rank] += counts[expert] / float64(len(holders))
		}
		total += counts[expert]
	}
	byHost, ranksOn, mean := map[string]float64{}, map[string]float64{}, total/float64(s.Ranks)
	for rank, host := range s.Hosts {
		byHost[host] += byRank[rank]
		ranksOn[host]++
	}
	for host, load := range byHost {
		b.Host = max(b.Host, load/ranksOn[host]/mean)
	}
	b.Rank = slices.Max(byRank) / mean
	return b
}

func moved(before, after ep.Table) (moves int) {
	for expert, holders := range after {
		for _, rank := range holders {
			if !slices.Contains(before[expert], rank) {
				moves++
			}
		}
	}
	return moves
}

// notes says what keeps a plan from a better balance.
func (s PlanSpec) notes(loads []workload.Load, file *ep.PlacementFile, worse []int) (notes []string) {
	const noticeable = 1.1
	worst, note := noticeable, ""
	for _, load := range loads {
		table, _ := file.Table(load.Layer) // each has one
		total := floats.Sum(load.Counts)
		for expert, count := range load.Counts {
			if share := count / float64(len(table[expert])) / (total / float64(s.Ranks)); share > worst {
				worst, note = share, fmt.Sprintf("expert %d%s alone gives its rank %.2f times the mean load: more --spare replicas would share it out",
					expert, workload.InLayer(load.Layer), share)
			}
		}
	}
	if note != "" {
		notes = append(notes, note)
	}
	if worse != nil {
		notes = append(notes, fmt.Sprintf("the busiest rank has more load than before in %s: try another --spare", Count(len(worse), "layer")))
	}
	if slots := s.Experts*s.Replicas + s.Spare; slots%s.Ranks != 0 {
		notes = append(notes, fmt.Sprintf("some ranks hold one expert fewer than the others: --spare %d would use that room", s.Spare+s.Ranks-slots%s.Ranks))
	}
	return notes
}
