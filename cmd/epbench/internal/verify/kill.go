package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/ep"
)

// In a kill case the group has one more rank than the job: the victim, which is the last. The first step is whole,
// and in the second the victim gets SIGKILL halfway through one call. The job's own ranks all survive.

// stage is one of the calls of a streamed step. The zero stage is none.
type stage int

const (
	routing stage = iota + 1
	dispatching
	combining
)

// killCases have enough chunks that no rank can finish a call in whose middle the victim dies.
func killCases(ranks int) []scenario {
	all := []scenario{
		{name: "kill/mid-dispatch", kill: dispatching, config: ep.Config{Wire: ep.FP8}},
		{name: "kill/mid-combine-fp8", kill: combining, config: ep.Config{CombineWire: ep.FP8}},
		{name: "kill/mid-dispatch-per-token", kill: dispatching, config: ep.Config{Layout: ep.PerToken, Combine: ep.Local}},
		{
			name: "kill/mid-combine-kept", kill: combining, config: ep.Config{Wire: ep.FP8, Combine: ep.Local},
			reuse: &reuse{hidden: 131, format: ep.Format{Wire: ep.FP8}, combineWire: ep.FP8},
		},
	}
	for i := range all {
		s, c := &all[i], &all[i].config
		c.Experts, c.MaxLocalExperts, c.TopK, c.Hidden, c.MaxTokens, c.StreamOnly = 2*ranks+3, 2*ranks+3, 4, 256, 2, true
		s.stream, s.table, s.edit, s.mesh = 19, expertZeroApart, evenTokensNameZero, i
	}
	return all
}

// expertZeroApart gives expert 0 to the last rank, and deals the others out to the rest, if there are any.
func expertZeroApart(_, experts int, ranks []int) (ep.Table, error) {
	table := ep.Table{{ranks[len(ranks)-1]}}
	for expert := 1; expert < experts; expert++ {
		table = append(table, []int{ranks[expert%max(len(ranks)-1, 1)]})
	}
	return table, nil
}

// evenTokensNameZero makes every chunk have a token that needs the victim, and one that does not.
func evenTokensNameZero(b *batch) {
	b.route(func(token, slot int) int64 {
		if token%2 == 0 && slot == token/2%b.topK {
			return 0
		}
		return max(b.ids[token*b.topK+slot], 1)
	})
}

// runKill is a survivor's part. The job's last rank also starts the victim.
func (t *trial) runKill(ctx context.Context) (wrong string, err error) {
	var victim *launch.Process
	if t.job.Rank == t.job.Setup.Ranks-1 {
		var launcher launch.Launcher
		defer launcher.Close(0)
		if victim, err = launcher.Start(victimRole, t.job.Setup.Ranks); err != nil {
			return "", err
		}
		_ = victim.Send(victimOrder{t.job.Invite(t.mesh), t.seed}) // if it has died, Receive says how
	}
	if t.Rank, err = t.job.MeetGuest(ctx, t.mesh); err == nil {
		defer t.Close()
		err = t.survive(ctx)
	}
	if victim != nil {
		err = errors.Join(t.hear(ctx, victim, err == nil), err)
	}
	if err != nil {
		return "", err
	}
	found, err := harness.Share(ctx, t.job, t.wrong)
	return cmp.Or(found...), err
}

// hear takes in what the victim found, and returns its error, which may be the cause of the others'.
func (t *trial) hear(ctx context.Context, victim *launch.Process, survived bool) error {
	if !survived {
		victim.Kill()
	}
	for {
		var wrong string
		err := victim.Receive(ctx, &wrong)
		switch {
		case err == nil:
			t.wrong = cmp.Or(t.wrong, wrong)
		case launch.IsKill(err):
			return nil
		default:
			return fmt.Errorf("the rank that was to be killed: %w", err)
		}
	}
}

// survive takes a whole step and the one with the kill. The survivors then agree, and repeat that one among themselves.
func (t *trial) survive(ctx context.Context) error {
	whole, err := t.playUntilKill(ctx, func(*expectation) error { return nil })
	if err != nil {
		return err
	}
	agreed, err := t.group.Agree(ctx)
	if err != nil {
		return err
	}
	if !slices.Equal(agreed.Ranks, t.job.Members) {
		return fmt.Errorf("the survivors agreed on ranks %v, and not on %v", agreed.Ranks, t.job.Members)
	}
	if t.reuse != nil {
		whole.goneFrom = routing
		if err := t.playAgain(ctx, whole); err != nil {
			return err
		}
	}
	repeated, err := expect(t.scenario, t.seed, 1, agreed.Ranks)
	if err != nil {
		return err
	}
	return t.playStreamed(ctx, repeated)
}

// playUntilKill takes both steps, shows the second to between before it begins, and returns the first.
func (t *trial) playUntilKill(ctx context.Context, between func(*expectation) error) (*expectation, error) {
	whole, errWhole := expect(t.scenario, t.seed, 0, t.Members)
	cut, errCut := expect(t.scenario, t.seed, 1, t.Members)
	err := cmp.Or(errWhole, errCut)
	if err == nil {
		err = t.open(ctx)
	}
	if err == nil {
		err = t.playStreamed(ctx, whole)
	}
	if err == nil {
		err = between(cut)
	}
	if err != nil {
		return nil, err
	}
	cut.goneFrom = t.kill
	return whole, t.playStreamed(ctx, cut)
}

// noteLoss checks the report of a call that the victim did not see to its end.
func (t *trial) noteLoss(e *expectation, report error) {
	victim := e.victim()
	partial, ok := errors.AsType[*ep.PartialError](report)
	if !ok || !slices.Equal(partial.Ranks, []int{victim}) {
		t.note(e, fmt.Errorf("rank %d was killed, but the call did not report it alone (its error is %v)", victim, report))
		return
	}
	e.lost = partial.Tokens
	for _, token := range e.lost {
		if !slices.ContainsFunc(e.served(victim, t.Rank.Rank, token), func(id int64) bool { return id >= 0 }) {
			t.note(e, fmt.Errorf("token %d is reported lost, but has no slot on rank %d", token, victim))
		}
	}
}
