package workload

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/textfile"
)

// Plan says which ranks make up the group, phase after phase.
type Plan []Phase

// Phase is a stretch of steps. Both lists are in ascending order.
type Phase struct {
	Ranks  []int // all that start the phase, including Killed
	Killed []int // those that are killed during it
}

// Survivors returns the ranks that are still there when the phase ends. There is always one.
func (p Phase) Survivors() []int {
	return slices.DeleteFunc(slices.Clone(p.Ranks), func(rank int) bool { return slices.Contains(p.Killed, rank) })
}

// MaxRanks is the capacity that the plan needs: one more than its highest rank.
func (p Plan) MaxRanks() int {
	capacity := 0
	for _, phase := range p {
		for _, rank := range phase.Ranks {
			capacity = max(capacity, rank+1)
		}
	}
	return capacity
}

const planExample = "a plan is a list of phases, each a list of ranks, such as [[0, 1], [0, 1, -2]]"

// LoadPlan reads a JSON list of phases, each a list of ranks. A minus sign marks a rank that is
// killed during the phase, so -0 kills rank 0. Errors count phases from 0.
func LoadPlan(path string) (Plan, error) {
	plan, err := readPlan(path)
	if err != nil {
		return nil, fmt.Errorf("plan %s: %w", path, err)
	}
	return plan, nil
}

func readPlan(path string) (Plan, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, err
	}
	value, err := decode(text, 1)
	if err != nil {
		return nil, locateSyntaxError(text, err)
	}
	phases, _ := value.([]any)
	if len(phases) == 0 {
		return nil, fmt.Errorf("the file holds %s, but %s", show(value), planExample)
	}
	plan := make(Plan, len(phases))
	for i, phase := range phases {
		if plan[i], err = parsePhase(phase); err != nil {
			return nil, fmt.Errorf("phase %d, %s: %w", i, show(phase), err)
		}
	}
	return plan, nil
}

// locateSyntaxError adds the phase in or after which text stops being JSON.
func locateSyntaxError(text []byte, err error) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	if opening, _ := decoder.Token(); opening != json.Delim('[') {
		return fmt.Errorf("%w (%s)", err, planExample)
	}
	phase := 0
	for ; decoder.More(); phase++ {
		rest := bytes.TrimLeft(text[decoder.InputOffset():], ", \t\n")
		if len(rest) == 0 || rest[0] == ']' {
			break
		}
		if decoder.Decode(new(json.RawMessage)) != nil {
			return fmt.Errorf("phase %d: %w", phase, err)
		}
	}
	if phase == 0 {
		return err
	}
	return fmt.Errorf("after phase %d: %w", phase-1, err)
}

func parsePhase(value any) (Phase, error) {
	items, ok := value.([]any)
	if !ok {
		return Phase{}, errors.New("it is not a list: " + planExample)
	}
	var phase Phase
	for _, item := range items {
		rank, ok := integer(item, 1-maxRanks, maxRanks-1)
		if !ok {
			return Phase{}, fmt.Errorf("%s is not a rank: use a whole number in 0..%d, with a minus sign to kill it",
				show(item), maxRanks-1)
		}
		if signed, _ := number(item); math.Signbit(signed) {
			rank = -rank
			phase.Killed = append(phase.Killed, rank)
		}
		if slices.Contains(phase.Ranks, rank) {
			return Phase{}, fmt.Errorf("rank %d is listed twice", rank)
		}
		phase.Ranks = append(phase.Ranks, rank)
	}
	if len(phase.Killed) == len(phase.Ranks) {
		return Phase{}, errors.New("it needs at least one rank that is not killed")
	}
	slices.Sort(phase.Ranks)
	slices.Sort(phase.Killed)
	return phase, nil
}
