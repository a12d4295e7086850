package elastic

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/layer"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/cmd/epbench/internal/workload"
	"github.com/epmesh/epmesh/ep"
	"github.com/epmesh/epmesh/internal/hostmem"
)

// Spec is what Run plays.
type Spec struct {
	bench.Workload
	Plan     workload.Plan
	Iters    int // the least steps in a phase
	Replicas int // of each expert, where a phase has that many ranks
}

// Report is the result of Run. Its platform's Ranks is the group's capacity.
type Report struct {
	bench.Header
	bench.Outcome
	bench.Platform
	bench.Workload
	Replicas int           `json:"replicas"`
	Phases   []PhaseReport `json:"phases"` // up to the one that went wrong, if any
	Notes    []string      `json:"notes"`
}

// PhaseReport is one phase of a plan.
type PhaseReport struct {
	Ranks  []int `json:"ranks"`  // that started it
	Failed []int `json:"failed"` // that the survivors agreed were lost in it
	// Steps were all verified. They include the repeated ones, and those taken while the next phase's ranks connected.
	Steps    int `json:"steps"`
	Repeated int `json:"repeated"`
	// StallMS is the longest step on any survivor, with its stand-in experts and any agreement after it.
	StallMS float64 `json:"stall_ms"`
	// LostSlots is how many slots of all ranks found no expert in the last step.
	LostSlots int `json:"lost_slots"`
	// MovedExperts is how many replicas the ranks hold in it and did not before, which in the first phase is all.
	MovedExperts int `json:"moved_experts"`
}

func (p *PhaseReport) add(tally Tally) {
	p.Steps, p.Repeated, p.LostSlots = p.Steps+tally.Steps, p.Repeated+tally.Repeated, tally.LostSlots
	p.StallMS = max(p.StallMS, float64(tally.Stall)/float64(time.Millisecond))
}

// crowd returns the most ranks that are alive at once.
func (s Spec) crowd() (most int) {
	var survivors []int
	for _, phase := range s.Plan {
		most = max(most, len(phase.Ranks)+len(without(survivors, phase.Ranks)))
		survivors = phase.Survivors()
	}
	return most
}

// config refuses a spec that cannot run on a resolved setup.
func (s Spec) config(setup harness.Setup) (Config, error) {
	c := Config{Setup: setup, Workload: s.Workload, MaxRanks: s.Plan.MaxRanks(), Replicas: s.Replicas}
	switch {
	case s.Iters < 1:
		return c, usage.Errorf("--iters is %d but must be at least 1", s.Iters)
	case s.Replicas < 1:
		return c, usage.Errorf("--replicas is %d but must be at least 1", s.Replicas)
	case setup.Transport == harness.InProcess && setup.Device != harness.CPU:
		return c, usage.Errorf("--transport inproc cannot go with --device %s here, since a rank that joins "+
			"would wait for the others' kernels: use shm", setup.Device)
	}
	setup.Ranks, c.Setup.Ranks = s.crowd(), c.MaxRanks
	if id := setup.Identity; setup.Store != "" {
		setup.Ranks, setup.Store = min(setup.Ranks, (c.MaxRanks+id.Ranks-1)/id.Ranks*id.LocalRanks), "" // those on this host
	}
	if err := s.Check(setup, setup.Ranks*batchesInTurn*4*s.Tokens*s.Hidden); err != nil {
		return c, err
	}
	for _, phase := range s.Plan {
		// With this room, a lost replica fits on some rank that lacks its expert, so that no other has to move.
		replicas := min(s.Replicas, len(phase.Ranks))
		takers := len(phase.Ranks) - replicas + 1
		c.MaxLocalExperts = min(s.Experts, max(c.MaxLocalExperts, (s.Experts*replicas+takers-1)/takers))
	}
	size, err := ep.SizeOf(c.group(), c.MaxRanks)
	if err != nil {
		return c, usage.Mark(err)
	}
	if setup.Device == harness.CUDA {
		size.Private = 0
	}
	if err := hostmem.Check(size.Window + size.Private); err != nil {
		return c, usage.Errorf("a group with room for rank %d %w: use fewer tokens or lower rank numbers", c.MaxRanks-1, err)
	}
	_, err = s.Inputs()
	return c, err
}

// Run plays a plan on ranks that it starts, or with a store, is one of the agents that do. A wrong result is
// no error here: see the report's Outcome. onProgress, which may be nil, hears of each phase.
func Run(ctx context.Context, setup harness.Setup, spec Spec, onProgress harness.ProgressFunc) (Report, error) {
	config, err := spec.config(setup)
	if err != nil {
		return Report{}, err
	}
	spec.Layers = spec.Layers[:min(len(spec.Layers), batchesInTurn)] // no batch would be of the others
	if setup.Store != "" {
		return runAgent(ctx, spec, config, onProgress)
	}
	return spec.conduct(ctx, config, nil, onProgress)
}

func (s Spec) conduct(ctx context.Context, config Config, others *agents, onProgress harness.ProgressFunc) (Report, error) {
	t, err := NewCluster(config)
	if err != nil {
		return Report{}, err
	}
	defer t.Close()

	setup := config.Setup
	if t.agents, setup.Ranks = others, s.crowd(); others != nil {
		setup.Ranks = setup.Identity.Ranks
	}
	report := Report{
		Header: bench.NewHeader("elastic"), Outcome: bench.OutcomeOf(""), Workload: s.Workload, Replicas: s.Replicas,
		Notes: append([]string{}, setup.Notes()...),
	}
	inputs, err := s.Inputs()
	if err != nil {
		return report, err
	}
	report.Notes = append(report.Notes, inputs.Router.Notes()...)
	for i, phase := range s.Plan {
		if onProgress != nil {
			onProgress(i, len(s.Plan))
		}
		if len(phase.Ranks) < s.Replicas {
			report.Notes = append(report.Notes, fmt.Sprintf("phase %d has too few ranks for %d replicas, so each holds every expert", i, s.Replicas))
		}
		played, err := s.play(ctx, t, i)
		report.Platform, report.Phases = t.Platform, append(report.Phases, played)
		if errors.As(err, new(wrongResult)) {
			report.Outcome = bench.OutcomeOf(fmt.Sprintf("phase %d, %v", i, err))
			return report, nil
		} else if err != nil {
			return report, fmt.Errorf("phase %d: %w", i, err)
		}
	}
	_, err = t.Regroup(ctx, nil, false)
	return report, err
}

func (s Spec) play(ctx context.Context, t *Cluster, i int) (PhaseReport, error) {
	phase := s.Plan[i]
	report := PhaseReport{Ranks: phase.Ranks, Failed: []int{}}
	err := startMissing(t, phase.Ranks)
	if err == nil {
		report.MovedExperts, err = t.Regroup(ctx, phase.Ranks, false)
	}
	if err != nil {
		return report, err
	}

	stint := Stint{Steps: s.Iters, Doomed: phase.Killed}
	if len(phase.Killed) > 0 {
		stint.After, stint.At = s.Iters/2, layer.Point(rand.New(rand.NewPCG(s.Seed, uint64(i))).IntN(int(layer.Points)))
		stint.Steps -= stint.After
	}
	tally, err := t.Serve(ctx, stint, func(e Event) {
		if e.Kind == Cue {
			t.Kill(e.Rank)
		}
	})
	if err != nil {
		return report, err
	}
	report.add(tally)
	if agreed := tally.Accounts[phase.Survivors()[0]].Agreements; len(agreed) > 0 {
		report.Failed = without(phase.Ranks, agreed[len(agreed)-1])
	}

	if i+1 < len(s.Plan) {
		err = startMissing(t, s.Plan[i+1].Ranks)
	}
	for err == nil && t.Connecting() {
		if tally, err = t.Serve(ctx, Stint{Steps: 1}, nil); err == nil {
			report.add(tally)
		}
	}
	return report, err
}

func startMissing(t *Cluster, ranks []int) error {
	for _, rank := range without(ranks, t.alive()) {
		if err := t.Start(rank, ranks); err != nil {
			return err
		}
	}
	return nil
}
