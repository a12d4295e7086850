package harness

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
)

// closingGrace is how long ranks that have done their work get to close and exit.
const closingGrace = 10 * time.Second

// Job is work that a fixed set of ranks does together. Its spec and its result travel as JSON.
type Job[Spec, Result any] struct {
	name string
	work func(context.Context, *Rank, Spec) (Result, error)
	role *launch.Role
}

type order[Spec any] struct {
	Setup   Setup
	Spec    Spec
	Watched bool
}

// news is a rank's progress, or if Finished, its result.
type news[Result any] struct {
	Done, Total int
	Finished    bool
	Result      Result
}

// NewJob defines a job, and like launch.NewRole is for when packages are initialised.
//
// The context of work ends when any rank fails. Work must leave its groups open: the job closes them once
// every rank has returned, or has been told why this one failed.
func NewJob[Spec, Result any](name string, work func(context.Context, *Rank, Spec) (Result, error)) *Job[Spec, Result] {
	j := &Job[Spec, Result]{name: name, work: work}
	j.role = launch.NewRole(name, j.serve)
	return j
}

// Do runs the job on a resolved setup. It starts the ranks and returns rank 0's result, or with a store,
// is one rank and returns its own. An error is the first cause, not what followed from it. onProgress may be nil.
func (j *Job[Spec, Result]) Do(ctx context.Context, setup Setup, spec Spec, onProgress ProgressFunc) (result Result, err error) {
	if setup.Phased {
		return j.runPhased(ctx, setup, spec, onProgress)
	}
	if setup.Store == "" {
		return j.launch(ctx, order[Spec]{setup, spec, onProgress != nil}, onProgress)
	}
	store, release, err := setup.OpenStore(ctx)
	if err != nil {
		return result, err
	}
	defer release()
	r, err := Connect(ctx, setup, Enrollment{Rank: setup.Identity.Rank, LocalRank: setup.Identity.LocalRank, Store: store})
	if err != nil {
		return result, err
	}
	defer r.Close()
	return j.perform(ctx, r, spec, onProgress)
}

func (j *Job[Spec, Result]) launch(ctx context.Context, o order[Spec], onProgress ProgressFunc) (result Result, err error) {
	launcher, err := launch.NewLauncher(o.Setup.Transport == InProcess)
	if err != nil {
		return result, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	ranks, ctx := errgroup.WithContext(ctx)
	for rank := 0; rank < o.Setup.Ranks && ctx.Err() == nil; rank++ {
		p, err := launcher.Start(j.role, rank)
		ranks.Go(func() error {
			if err != nil {
				return err
			}
			_ = p.Send(o) // if the rank has died, Receive says how
			for {
				var n news[Result]
				switch err := p.Receive(ctx, &n); {
				case err != nil:
					return err
				case !n.Finished:
					onProgress(n.Done, n.Total)
					continue
				case rank == 0:
					result = n.Result
				}
				return nil
			}
		})
	}
	interrupted := context.Cause(ctx)
	if ranks.Wait() != nil || interrupted != nil {
		launcher.Close(0)
		return result, context.Cause(ctx)
	}
	launcher.Close(closingGrace)
	return result, nil
}

// serve is a launched rank. It reports before it closes, so that the parent hears a cause before its effects.
func (j *Job[Spec, Result]) serve(ctx context.Context, parent *launch.Parent) error {
	var o order[Spec]
	if err := parent.Receive(ctx, &o); err != nil {
		return err
	}
	r, err := Connect(ctx, o.Setup, EnrollmentOf(parent))
	if err != nil {
		return err
	}
	defer r.Close()
	var onProgress ProgressFunc
	if o.Watched && r.Rank == 0 {
		onProgress = func(done, total int) { _ = parent.Send(news[Result]{Done: done, Total: total}) }
	}
	result, err := j.perform(ctx, r, o.Spec, onProgress)
	if err != nil {
		parent.Fail(err)
		return nil
	}
	return parent.Send(news[Result]{Finished: true, Result: result})
}

func (j *Job[Spec, Result]) perform(ctx context.Context, r *Rank, spec Spec, onProgress ProgressFunc) (result Result, err error) {
	defer r.Progress.watch(onProgress)()
	err = r.together(ctx, j.name, func(ctx context.Context) (err error) {
		result, err = j.work(ctx, r, spec)
		return err
	})
	return result, err
}
