package ep_test

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/ep"
)

// longTimeout is a timeout that no healthy rank runs into, however busy the machine.
const longTimeout = 60 * time.Second

// small is the shape for tests that are not about shapes.
var small = ep.Config{Experts: 8, TopK: 3, Hidden: 24, MaxTokens: 6}

// roomy is small with room for any table.
var roomy = ep.Config{Experts: 8, TopK: 3, Hidden: 24, MaxTokens: 6, MaxLocalExperts: 8}

// tester is a *testing.T or a *rapid.T.
type tester interface {
	require.TestingT
	Helper()
	Cleanup(func())
}

// cluster is the ranks of one job, as goroutines. They act in phases: see each.
type cluster struct {
	t          tester
	ctx        context.Context
	cancel     func()
	backend    backend
	config     ep.Config
	maxRanks   int
	store      rendezvous.Store
	transport  channels.Transport
	ranks      []*rank // by number: the latest incarnation, or nil
	members    []int   // that take part in each
	seed       uint64
	spareBytes int // of GPU memory that a test needs beyond those of steps

	// prepare, if set, may change a rank's configs before it connects.
	prepare func(*rank, *channels.Config, *ep.Config)

	mu       sync.Mutex
	started  []*rank
	meshes   []*channels.Mesh
	failures []string
}

// rank is one incarnation. It is also the require.TestingT of the goroutine that acts for it.
type rank struct {
	*cluster
	number int
	mesh   *channels.Mesh
	group  *ep.Group
	memory
}

func (r *rank) Errorf(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = append(r.failures, fmt.Sprintf("rank %d: ", r.number)+fmt.Sprintf(format, args...))
}

// FailNow also frees the other ranks from waiting for this one.
func (r *rank) FailNow() {
	r.cancel()
	r.setTimeout(time.Millisecond)
	runtime.Goexit()
}

func sequence(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

func without(numbers []int, gone ...int) []int {
	return slices.DeleteFunc(slices.Clone(numbers), func(n int) bool { return slices.Contains(gone, n) })
}

// newCluster returns a job that nobody has joined yet. It is closed with the test.
func newCluster(t tester, b backend, config ep.Config, maxRanks int) *cluster {
	c := &cluster{
		t: t, backend: b, config: config, maxRanks: maxRanks,
		store: rendezvous.Memory(), transport: b.transport(), ranks: make([]*rank, maxRanks),
	}
	c.ctx, c.cancel = context.WithTimeout(context.Background(), 2*longTimeout)
	t.Cleanup(c.close)
	return c
}

// start returns a job whose ranks 0 to ranks-1 have opened a group.
func start(t tester, b backend, config ep.Config, ranks int) *cluster {
	t.Helper()
	c := newCluster(t, b, config, ranks)
	c.open(sequence(ranks)...)
	return c
}

func (c *cluster) open(members ...int) {
	c.t.Helper()
	c.members = members
	c.add(members...)
	c.each(func(r *rank) { require.NoError(r, r.join(members)) })
}

// add makes new incarnations, with all the GPU memory that tests will need of them.
func (c *cluster) add(numbers ...int) {
	c.t.Helper()
	for _, number := range numbers {
		r := &rank{cluster: c, number: number}
		c.ranks[number], c.started = r, append(c.started, r)
		if c.backend.onGPU() {
			size, _ := ep.SizeOf(c.config, c.maxRanks) // Open will say what is wrong with the config
			require.NoError(c.t, r.memory.open(c.backend.devices[number%len(c.backend.devices)], 4*(size.Window+size.Private)+c.spareBytes+1<<20))
		}
	}
}

// admit starts a new incarnation of a rank, has the members activate it, and spreads the experts over all.
func (c *cluster) admit(number int) {
	c.t.Helper()
	c.add(number)
	c.members = append(without(c.members, number), number)
	slices.Sort(c.members)
	c.each(func(r *rank) {
		if r.number == number {
			require.NoError(r, r.join(c.members))
		} else {
			require.NoError(r, r.group.Activate(r.ctx, number))
		}
	})
	c.place(ep.SpreadTable(c.config.Experts, c.members, 1))
}

// join connects the rank and opens its group.
func (r *rank) join(members []int) error {
	config, err := r.connect(members)
	if err == nil {
		r.group, err = ep.Open(r.ctx, r.mesh, config)
	}
	return err
}

// connect returns the config for the rank's group.
func (r *rank) connect(members []int) (config ep.Config, err error) {
	meshConfig := channels.Config{
		Rank: r.number, Members: members, MaxRanks: r.maxRanks, Store: r.store, Transport: r.transport, Timeout: longTimeout,
	}
	if config = r.config; r.gpu != nil {
		config.Device = r.gpu
	}
	if r.prepare != nil {
		r.prepare(r, &meshConfig, &config)
	}
	if r.mesh, err = channels.Connect(r.ctx, meshConfig); err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.meshes = append(r.meshes, r.mesh)
	}
	return config, err
}

// each runs a phase: all members act at once, and it returns when they and their streams are done.
// Ranks that share a GPU may allocate and free only in a phase without steps.
func (c *cluster) each(act func(*rank)) {
	c.t.Helper()
	c.on(c.members, act)
}

// on is each for the given ranks.
func (c *cluster) on(numbers []int, act func(*rank)) {
	c.t.Helper()
	var all sync.WaitGroup
	for _, number := range numbers {
		r := c.ranks[number]
		all.Go(func() {
			act(r)
			r.synchronize()
		})
	}
	all.Wait()
	if len(c.failures) > 0 { // later ones tend to follow from the first
		c.t.Errorf("%s", c.failures[0])
		c.t.FailNow()
	}
}

// rounds takes healthy steps of random tokens on all members.
func (c *cluster) rounds(steps int) {
	c.t.Helper()
	for range steps {
		l := c.layer()
		c.each(func(r *rank) { r.round(l) })
	}
}

// place gives the members' groups a new table.
func (c *cluster) place(table ep.Table) {
	c.t.Helper()
	c.each(func(r *rank) { require.NoError(r, r.group.Placement().Set(table, r.stream)) })
}

func (c *cluster) setTimeout(timeout time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, mesh := range c.meshes {
		_ = mesh.SetTimeout(timeout) // it is positive
	}
}

func (c *cluster) network() *inproc.Network { return c.transport.(*inproc.Network) }

func (c *cluster) element() ep.DType { return cmp.Or(c.config.Element, ep.BF16) }

func (c *cluster) close() {
	var all sync.WaitGroup
	for _, mesh := range c.meshes {
		all.Go(func() { mesh.Close() })
	}
	all.Wait()
	for _, r := range c.started {
		if err := r.memory.close(); err != nil {
			c.t.Errorf("rank %d: %v", r.number, err)
		}
	}
	c.meshes, c.started = nil, nil
	c.cancel()
}
