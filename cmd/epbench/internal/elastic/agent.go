package elastic

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/epmesh/epmesh/cmd/epbench/internal/bench"
	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/launch"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
	"github.com/epmesh/epmesh/internal/mesh"
)

// With a store, the processes that the user starts are agents. They have a mesh of their own, which no plan
// harms. The first plays the plan, and the others start, kill and speak for the ranks that fall to them.
var agentJob = harness.NewJob("elastic-agent", beAgent)

const topicRelay = "bench/relay"

// relayed is a message between the first agent and another. With no field set it only shows that its sender lives.
type relayed struct {
	Process int // numbers the processes of a run

	// To an agent.
	Rank     int            `json:",omitempty"`
	Founders []int          `json:",omitempty"` // starts the process
	Kill     bool           `json:",omitempty"`
	Outcome  *bench.Outcome `json:",omitempty"` // ends the run

	Body json.RawMessage `json:",omitempty"` // for or from the process

	// From an agent, after a process's last message.
	Failure  *usage.Failure `json:",omitempty"`
	Finished bool           `json:",omitempty"`
}

type agentSpec struct {
	spec       Spec
	config     Config
	onProgress harness.ProgressFunc
}

func runAgent(ctx context.Context, spec Spec, config Config, onProgress harness.ProgressFunc) (Report, error) {
	setup := config.Setup
	setup.Ranks, setup.Epoch = setup.Identity.Ranks, 1
	setup.Device, setup.Window, setup.Multiprocessors, setup.Bind = harness.CPU, "auto", 0, false
	return agentJob.Do(ctx, setup, agentSpec{spec, config, onProgress}, nil)
}

func beAgent(ctx context.Context, r *harness.Rank, a agentSpec) (Report, error) {
	inputs, err := a.spec.Inputs()
	if err != nil {
		return Report{}, err
	}
	if err := r.Agree(ctx, slices.Concat(a.spec.Settings(inputs), []harness.Setting{
		harness.Flag("--plan", a.spec.Plan), harness.Flag("--replicas", a.spec.Replicas),
	})...); err != nil {
		return Report{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	on := (*mesh.Mesh)(r.Mesh)
	if r.Rank != 0 {
		outcome, err := relay(ctx, on.Peer(0), a.config)
		return Report{Outcome: outcome}, err
	}

	others := &agents{peers: make([]*mesh.Peer, r.Setup.Ranks)}
	for agent := 1; agent < len(others.peers); agent++ {
		others.peers[agent] = on.Peer(agent)
		go func() { cancel(others.listen(ctx, on.Peer(agent), r.Setup.Timeout)) }()
	}
	report, err := a.spec.conduct(ctx, a.config, others, a.onProgress)
	for agent := 1; agent < len(others.peers) && err == nil; agent++ {
		post(others.peers[agent], relayed{Outcome: &report.Outcome})
	}
	return report, err
}

func post(to *mesh.Peer, message relayed) { to.Send(topicRelay, mesh.Encode(message)) }

// converse hands a peer's messages to take until that is done, and gives up on a peer that is silent for the timeout.
func converse(ctx context.Context, peer *mesh.Peer, timeout time.Duration, take func(relayed) (done bool)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		for ctx.Err() == nil {
			post(peer, relayed{})
			time.Sleep(min(timeout/4, time.Second))
		}
	}()
	for {
		var message relayed
		body, err := peer.Receive(ctx, topicRelay)
		if err == nil {
			err = json.Unmarshal(body, &message)
		}
		if err != nil {
			return fmt.Errorf("among the epbench processes, %w", err)
		}
		if take(message) {
			return nil
		}
	}
}

// relay is an agent other than the first.
func relay(ctx context.Context, first *mesh.Peer, config Config) (outcome bench.Outcome, err error) {
	launcher, err := launch.NewLauncher(false)
	if err != nil {
		return outcome, err
	}
	defer launcher.Close(0)
	processes := map[int]*launch.Process{}
	err = converse(ctx, first, config.Setup.Timeout, func(message relayed) bool {
		switch process := processes[message.Process]; {
		case message.Outcome != nil:
			outcome = *message.Outcome
			return true
		case message.Founders != nil:
			process, err := startMember(launcher, config, message.Rank, message.Founders)
			if err != nil {
				post(first, relayed{Process: message.Process, Failure: usage.Pack(err)})
				break
			}
			processes[message.Process] = process
			go speakFor(ctx, process, message.Process, first)
		case process == nil:
		case message.Kill:
			process.Kill()
		default:
			_ = process.Send(message.Body) // if the rank has died, speakFor says how
		}
		return false
	})
	return outcome, err
}

func speakFor(ctx context.Context, process *launch.Process, number int, first *mesh.Peer) {
	for err := error(nil); err == nil; {
		message := relayed{Process: number}
		err = process.Receive(ctx, &message.Body)
		if message.Finished = errors.Is(err, launch.ErrFinished); err != nil && !message.Finished {
			message.Failure = usage.Pack(err)
		}
		post(first, message)
	}
}

// agents are the others, as the first sees them.
type agents struct {
	peers     []*mesh.Peer // by number, and nil for the first
	started   int
	processes sync.Map // number to *remote
}

// hosts reports whether a rank falls to another agent.
func (a *agents) hosts(rank int) bool { return a != nil && rank%len(a.peers) != 0 }

func (a *agents) start(rank int, founders []int) *remote {
	a.started++
	p := &remote{agent: a.peers[rank%len(a.peers)], number: a.started, inbox: make(chan relayed), killed: make(chan struct{})}
	a.processes.Store(p.number, p)
	post(p.agent, relayed{Process: p.number, Rank: rank, Founders: founders})
	return p
}

func (a *agents) listen(ctx context.Context, agent *mesh.Peer, timeout time.Duration) error {
	return converse(ctx, agent, timeout, func(message relayed) bool {
		if p, known := a.processes.Load(message.Process); known {
			p.(*remote).deliver(ctx, message)
		}
		return false
	})
}

// remote is a process on another agent's host.
type remote struct {
	agent  *mesh.Peer
	number int
	inbox  chan relayed
	killed chan struct{}
}

func (p *remote) deliver(ctx context.Context, message relayed) {
	select {
	case p.inbox <- message:
	case <-p.killed:
	case <-ctx.Done():
	}
}

func (p *remote) Send(message any) error {
	post(p.agent, relayed{Process: p.number, Body: mesh.Encode(message)})
	return p.agent.Err()
}

func (p *remote) Receive(ctx context.Context, message any) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-p.killed:
		return launch.ErrFinished
	case got := <-p.inbox:
		switch {
		case got.Finished:
			return launch.ErrFinished
		case got.Failure != nil:
			return got.Failure.Err()
		}
		return json.Unmarshal(got.Body, message)
	}
}

// Kill does not wait, but the agent starts no other process before this one has gone.
func (p *remote) Kill() {
	post(p.agent, relayed{Process: p.number, Kill: true})
	close(p.killed)
}
