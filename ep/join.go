package ep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/ep/internal/balance"
	"github.com/epmesh/epmesh/internal/exchange"
	"github.com/epmesh/epmesh/internal/mesh"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// JoinConfig describes one rank of a group that recovers, admits ranks and rebalances by itself.
//
// The callbacks run one at a time, on the goroutine that called [Join] or [Member.Sync], and may take as long as
// they need. They must not call the member, its group or its placements.
type JoinConfig struct {
	// Group needs a MaxLocalExperts, which decides how few ranks can serve. Its Members are the ranks that must
	// all be ready for the group to start when nobody serves yet, and need not include this one.
	Group Config
	// Layers is the number of placements: 1 by default. It, MinReplicas and Spare must be the same on every rank.
	Layers int
	// MinReplicas and Spare are those of a [PlanRequest]. Experts have fewer replicas while there is no room.
	MinReplicas, Spare int
	// Host keeps an expert's replicas apart. The default is the name of this machine.
	Host string
	// Stream is for setting placements on a GPU.
	Stream Stream

	// Load makes room for an expert's weights and reads them, from a checkpoint say. It is for experts that no
	// peer can send, and should return early if its context ends.
	Load func(ctx context.Context, layer, expert int) error
	// Keep gives the experts that this rank holds from now on, in the order of a step's rows. The weights of all
	// others of that layer must be forgotten. Until then a rank has up to twice MaxLocalExperts of them.
	Keep func(layer int, experts []int) error

	// Endpoint carries weights between ranks. Without one, every replica comes from Load. The tags are random
	// 64-bit numbers, so the caller can use the endpoint too.
	Endpoint *p2p.Endpoint
	// Weights returns the memory of an expert, to be sent or to be filled, and makes room for one that has none.
	// All ranks must give buffers of the same number and sizes for an expert. It goes with Endpoint.
	Weights func(layer, expert int) ([]p2p.Buffer, error)
}

// maxHeld bounds the replicas of one rank over all layers, whose list must fit in a control message.
const maxHeld = 1 << 18

func (c *JoinConfig) check() error {
	switch {
	case c.Group.MaxLocalExperts == 0:
		return errors.New("MaxLocalExperts is not set: give a rank room for its share of the experts when the fewest ranks serve")
	case c.Layers < 1 || c.Layers > maxHeld/max(1, c.Group.MaxLocalExperts):
		return fmt.Errorf("the number of Layers is %d, outside 1..%d", c.Layers, maxHeld/max(1, c.Group.MaxLocalExperts))
	case c.MinReplicas < 0 || c.Spare < 0:
		return fmt.Errorf("MinReplicas is %d and Spare is %d, but both must be 0 or more", c.MinReplicas, c.Spare)
	case c.Load == nil || c.Keep == nil:
		return errors.New("the callbacks Load and Keep are needed")
	case (c.Endpoint == nil) != (c.Weights == nil):
		return errors.New("only one of Endpoint and Weights is set: give both, or neither to load every replica")
	}
	return nil
}

// Member is a rank of a group that looks after itself. Take steps on its Group with its placements, and call
// [Member.Sync] between them in place of Agree, Activate, Mask and [Placement.Set].
type Member struct {
	config     JoinConfig
	founders   []int
	group      *Group
	admission  *exchange.Admission
	placements []*Placement

	role  role
	round uint64
	value []byte // of the last round that stood

	plan      uint64 // that is in use, or 0 while this rank holds nothing
	ranks     []int  // that it was made for
	prepared  *plan  // whose weights are all here, but which is not in use
	cluttered bool   // the caller may have weights beyond those of the plan in use

	wantsRebalance, leaving bool
}

// role is how far a rank is into the group.
type role int

const (
	outside role = iota
	invited
	founding
	serving // it has the group's round and value
)

// Join makes this rank a member of the group that serves on a mesh, or starts that group if there is none. It is
// the same call for a first start, a new rank and a restart.
//
// It finds the other ranks in the store, so the mesh need only be connected with this rank as its Members. It
// says that this rank is ready, so load what every rank needs first. It returns once the members have admitted it
// in their next [Member.Sync], and it has the weights of its share. The result says where the group is.
//
// It waits as long as the context allows, but fails with channels.ErrTimeout if for a whole timeout nobody serves
// and one of the group's Members is not connected.
func Join(ctx context.Context, on *channels.Mesh, config JoinConfig) (*Member, SyncResult, error) {
	if on == nil {
		return nil, SyncResult{}, badInput(errors.New("the mesh is nil"))
	}
	config.Layers, config.MinReplicas = cmp.Or(config.Layers, 1), cmp.Or(config.MinReplicas, 1)
	if err := config.check(); err != nil {
		return nil, SyncResult{}, badInput(err)
	}
	if config.Host == "" {
		name, _ := os.Hostname() // ranks that cannot tell count as one host
		config.Host = cmp.Or(name, "localhost")
	}
	m := &Member{config: config, group: &Group{config: config.Group.withDefaults(), mesh: (*mesh.Mesh)(on)}}
	if err := m.open(); err != nil {
		m.group.Close()
		return nil, SyncResult{}, err
	}
	result, err := (&settling{Member: m}).run(ctx, false)
	if err != nil {
		return nil, SyncResult{}, err
	}
	return m, result, nil
}

// open allocates the group, so that the members need not wait for that.
func (m *Member) open() (err error) {
	g, c := m.group, &m.config
	if c.Group.SpreadOverAll {
		return badInput(errors.New("the config has SpreadOverAll, but Join places the experts itself: leave it out"))
	}
	if m.founders, err = g.startingRanks(); err != nil {
		return err
	}
	layout, err := g.config.layOut(g.mesh.MaxRanks(), len(m.founders))
	if err != nil {
		return badInput(err)
	}
	if err := g.allocate(layout); err != nil {
		return err
	}
	for range c.Layers {
		placement, err := g.NewPlacement(balance.Spread(c.Group.Experts, m.founders, 1))
		if err != nil {
			return err
		}
		m.placements = append(m.placements, placement)
	}
	g.placement = m.placements[0]
	return m.locked(func() error {
		m.admission = g.inner.StartAdmission([]link.Setting{
			{Name: "Layers", Value: strconv.Itoa(c.Layers)},
			{Name: "MinReplicas", Value: strconv.Itoa(c.MinReplicas)},
			{Name: "Spare", Value: strconv.Itoa(c.Spare)},
		})
		return nil
	})
}

// locked makes a call on the inside of the group.
func (m *Member) locked(call func() error) error {
	if err := m.group.betweenSteps("Sync"); err != nil {
		return err
	}
	defer m.group.mu.Unlock()
	return wrap(call())
}

// Group returns the group to take steps on. Closing it ends the member, as a death would.
func (m *Member) Group() *Group { return m.group }

// Placements returns the placement of each layer, for [Batch.Placement]. The first is also the group's own.
// They stay the same objects, so captured graphs stay valid.
func (m *Member) Placements() []*Placement { return slices.Clone(m.placements) }

// Waiting returns the ranks that have told this one that they are ready to join, in order. Any goroutine may call it.
func (m *Member) Waiting() []int { return ranksOf(m.admission.Waiting()) }

func ranksOf(processes []mesh.Identity) (ranks []int) {
	for _, id := range processes {
		ranks = append(ranks, id.Rank)
	}
	return ranks
}
