package membership

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/mesh"
)

// network joins machines by one queue, and delivers in the order of sending.
type network struct {
	nodes []*node
	queue []letter
	dead  set

	payload []byte // of each round of a handshake
}

type letter struct {
	from, to int32
	body     []byte // nil for the end of the connection
}

// node is a machine with a driver that only takes notes.
type node struct {
	*Machine
	net       *network
	rank      int
	refusal   error
	faults    map[int]error
	agreement Agreement
	progress  Progress
	sentBytes int
	diesIn    int // this many messages, if it is positive
}

func (n *node) Send(rank int, body []byte) {
	if n.net.dead.has(n.rank) {
		return
	}
	n.sentBytes += len(body)
	n.net.queue = append(n.net.queue, letter{int32(n.rank), int32(rank), body})
	if n.diesIn--; n.diesIn == 0 {
		n.net.kill(n.rank)
	}
}

func (n *node) Offer(int) []byte { return n.net.payload }
func (n *node) Accept(int, Round, uint32, []byte) ([]byte, error) {
	return n.net.payload, n.refusal
}
func (n *node) Discard(rank int, why error) { n.faults[rank] = why }
func (n *node) Resume(progress Progress)    { n.progress = progress }
func (n *node) Decide(agreement Agreement)  { n.agreement = agreement }

func newNetwork(ranks int) *network {
	net := &network{dead: make(set, setBytes(ranks))}
	for rank := range ranks {
		n := &node{net: net, rank: rank, faults: map[int]error{}}
		n.Machine, net.nodes = New(Config{Rank: rank, Ranks: ranks}, n), append(net.nodes, n)
	}
	return net
}

// activate has the ranks start sessions with each other.
func (net *network) activate(ranks ...int) *network {
	for i, rank := range ranks {
		n := net.nodes[rank]
		n.Activate(slices.Delete(slices.Clone(ranks), i, i+1), 0, n.progress)
	}
	net.deliver()
	return net
}

func (net *network) kill(rank int) {
	net.dead.add(rank)
	for to := range net.nodes {
		net.queue = append(net.queue, letter{from: int32(rank), to: int32(to)})
	}
}

func (net *network) deliver() {
	var batch []letter
	for len(net.queue) > 0 {
		batch, net.queue = net.queue, batch[:0]
		for _, l := range batch {
			switch to := net.nodes[l.to]; {
			case net.dead.has(to.rank):
			case l.body == nil:
				to.Lose(int(l.from), errLost, false)
			default:
				if err := to.Receive(int(l.from), l.body); err != nil {
					panic(err)
				}
			}
		}
	}
}

func (net *network) agree() {
	for _, n := range net.nodes {
		if !net.dead.has(n.rank) {
			n.Agree(n.progress)
		}
	}
	net.deliver()
}

func TestWhoSurvives(t *testing.T) {
	for name, c := range map[string]struct {
		dropped, cut [][2]int // the first rank has dropped the second, which heard of it; or neither heard
		dead, want   []int
	}{
		"nobody failed":                    {want: []int{0, 1, 2, 3}},
		"the dead go":                      {dead: []int{0, 2}, want: []int{1, 3}},
		"a late rank goes":                 {dropped: [][2]int{{3, 0}}, want: []int{1, 2, 3}},
		"a rank that all have dropped":     {dropped: [][2]int{{1, 0}, {2, 0}, {3, 0}}, want: []int{1, 2, 3}},
		"two that the others have dropped": {dropped: [][2]int{{2, 0}, {2, 1}, {3, 0}, {3, 1}}, want: []int{2, 3}},
		"all do not give way to one":       {dropped: [][2]int{{0, 1}, {0, 2}, {0, 3}}, dead: []int{0}, want: []int{1, 2, 3}},
		"nobody gives way to the dead":     {dropped: [][2]int{{0, 1}}, dead: []int{0}, want: []int{1, 2, 3}},
		"a cut drops the higher":           {cut: [][2]int{{1, 2}}, want: []int{0, 1, 3}},
		"two cuts to one rank":             {cut: [][2]int{{0, 1}, {0, 2}}, want: []int{1, 2, 3}},
		"two cuts apart":                   {cut: [][2]int{{0, 1}, {2, 3}}, want: []int{0, 2}},
		"a late rank settles a cut":        {cut: [][2]int{{0, 3}}, dropped: [][2]int{{1, 0}}, want: []int{1, 2, 3}},
	} {
		net := newNetwork(4).activate(0, 1, 2, 3)
		for i, pair := range slices.Concat(c.dropped, c.cut) {
			net.nodes[pair[0]].Lose(pair[1], errLost, false)
			net.nodes[pair[1]].Lose(pair[0], errLost, i < len(c.dropped))
		}
		for _, rank := range c.dead {
			net.kill(rank)
		}
		net.agree()
		for _, n := range net.nodes {
			if slices.Contains(c.want, n.rank) {
				assert.Equal(t, c.want, n.agreement.Ranks, "%s: rank %d", name, n.rank)
				assert.Equal(t, c.want, n.members.list(), "%s: rank %d", name, n.rank)
			} else {
				assert.NotContains(t, n.agreement.Ranks, n.rank, name)
			}
		}
	}
}

func TestANewcomerThatNotAllTookInGoesBeforeAMember(t *testing.T) {
	net := newNetwork(3).activate(1, 2)
	net.nodes[0].Activate([]int{1}, 1, Progress{})
	net.nodes[1].Activate([]int{0}, 0, Progress{})
	net.deliver()
	net.agree()
	require.Equal(t, []int{1, 2}, net.nodes[2].agreement.Ranks)
}

func TestRanksWhoseCountsAnActivationMovedApartGoBackToOneStep(t *testing.T) {
	net := newNetwork(3).activate(0, 1)
	net.nodes[0].progress.Steps, net.nodes[1].progress.Steps, net.nodes[2].progress.Steps = 5, 5, 20
	net.activate(0, 2).kill(2)
	require.EqualValues(t, 20, net.nodes[0].progress.Steps)

	net.nodes[0].progress, net.nodes[1].progress = Progress{Steps: 22, FailedStep: 22}, Progress{Steps: 6, FailedStep: 6}
	net.agree()
	for rank, repeat := range []int{2, 1} {
		require.Equal(t, Agreement{Ranks: []int{0, 1}, FailedStep: 21, Repeat: repeat}, net.nodes[rank].agreement)
		require.Equal(t, Progress{Steps: 22}, net.nodes[rank].progress)
	}
}

func TestARefusalReachesThePeerAndLeavesTheConnectionInStep(t *testing.T) {
	net := newNetwork(2)
	for _, refusal := range []error{errors.New("no memory"), mesh.Explain(mesh.ErrMismatch, "another shape")} {
		net.nodes[0].refusal = refusal
		fault := net.activate(0, 1).nodes[1].faults[0]
		require.ErrorContains(t, fault, refusal.Error())
		require.Equal(t, errors.Is(refusal, mesh.ErrMismatch), errors.Is(fault, mesh.ErrMismatch))
		require.False(t, net.nodes[0].Member(1) || net.nodes[1].Member(0))
	}
	net.nodes[0].refusal = nil
	require.True(t, net.activate(0, 1).nodes[0].Member(1))
}

func TestAnOfferOutlivesTheGroupThatReadIt(t *testing.T) {
	net := newNetwork(2)
	first, second := net.nodes[0], net.nodes[1]
	first.Activate([]int{1}, 0, Progress{})
	net.deliver()
	second.Close()
	second.Machine = New(Config{Rank: 1, Ranks: 2, Nonce: 99}, second)
	second.Activate([]int{0}, 0, Progress{})
	net.deliver()
	require.True(t, first.Member(1) && second.Member(0))
}

// Whatever a peer sends, in whichever call, the call ends once that peer is lost, and names no rank outside the group.
func FuzzReceive(f *testing.F) {
	vote := ballot{resume: 1, ranks: set{7}, droppedBy: set{4}}
	seeds := [][]byte{
		offer{nonce: 1}.encode(), encodeRound(kindAnswer, 2, nil), encodeRound(kindGo, 2, nil), encodeWithdrawal(2, reasonAgreeing, "x"),
		vote.encode(kindVote), vote.encode(kindDecision), ballot{resume: 1, ranks: set{0xff}}.encode(kindDecision), {byte(kindPart), 1}, {},
	}
	for i, seed := range seeds {
		f.Add(seed, seeds[(i+1)%len(seeds)], seed, i%2 == 0)
		f.Add(vote.encode(kindVote), vote.encode(kindVote), seed, true)
	}
	f.Fuzz(func(t *testing.T, first, second, third []byte, agrees bool) {
		n := newNetwork(3).activate(0, 1).nodes[0]
		if agrees {
			n.Agree(Progress{})
		} else {
			n.Activate([]int{1}, 0, Progress{})
		}
		_ = n.Receive(1, first) == nil && n.Receive(1, second) == nil && n.Receive(1, third) == nil
		n.Lose(1, errLost, false)
		require.False(t, n.Busy())
		require.Subset(t, []int{0, 1, 2}, n.agreement.Ranks)
	})
}

// recovery kills some ranks, and has the rest agree and start new sessions. Those that die during the agreement do so
// at random points of its first four rounds. It returns the mean time and the most bytes that a survivor spent.
func recovery(tb testing.TB, ranks, deaths int, during bool) (perRank time.Duration, mostBytes int) {
	net, random := newNetwork(ranks), rand.New(rand.NewPCG(1, 2))
	net.payload = make([]byte, 512)
	for _, n := range net.nodes {
		for rank := range ranks {
			n.members.add(rank)
		}
	}
	for _, rank := range random.Perm(ranks)[:deaths] {
		if during {
			net.nodes[rank].diesIn = 1 + random.IntN(4*(ranks-deaths))
		} else {
			net.kill(rank)
		}
	}
	start := time.Now()
	net.agree()
	took, survivors := time.Since(start), slices.DeleteFunc(slices.Clone(net.nodes), func(n *node) bool { return net.dead.has(n.rank) })
	require.Len(tb, survivors, ranks-deaths)
	for _, n := range survivors {
		require.Equal(tb, ranks-deaths, n.members.count())
		require.True(tb, slices.Equal(survivors[0].agreement.Ranks, n.agreement.Ranks))
		mostBytes = max(mostBytes, n.sentBytes)
	}
	return took / time.Duration(len(survivors)), mostBytes
}

func TestWhatARankSendsDoesNotGrowWithTheDead(t *testing.T) {
	_, one := recovery(t, 64, 1, false)
	_, many := recovery(t, 64, 16, false)
	require.Less(t, many, one)
	recovery(t, 64, 16, true)
}

// All 1,024 machines run on one thread. Each round of a handshake carries 512 bytes.
func BenchmarkRecoveryFrom64DeathsAmong1024(b *testing.B) {
	for _, when := range []string{"before", "during"} {
		b.Run(when, func(b *testing.B) {
			for b.Loop() {
				took, bytes := recovery(b, 1024, 64, when == "during")
				b.ReportMetric(took.Seconds()*1e3, "ms/rank")
				b.ReportMetric(float64(bytes)/1e6, "MB-sent/rank")
			}
		})
	}
}
