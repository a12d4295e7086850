package tests

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// twoHosts joins a container to a second network namespace by two links, each on a subnet of its own. The names are
// crossed: eth0 here leads to eth1 there.
const twoHosts = `mkdir -p /run/netns; mount -t tmpfs tmpfs /run/netns; ip netns add other; ip -n other link set lo up
for i in 0 1; do
  there=eth$((1 - i))
  ip link add eth$i type veth peer name $there netns other
  ip address add 10.77.$i.1/24 dev eth$i; ip link set eth$i up
  ip -n other address add 10.77.$i.2/24 dev $there; ip -n other link set $there up
done
until [ "$(cat /sys/class/net/eth[01]/operstate; ip netns exec other cat /sys/class/net/eth0/operstate /sys/class/net/eth1/operstate)" = "up
up
up
up" ]; do sleep 0.05; done
`

// routed moves the second host's addresses to subnets of their own, with a route over each link.
const routed = `for i in 0 1; do
  there=eth$((1 - i)); ip -n other address flush dev $there; ip -n other address add 10.78.$i.2/24 dev $there
  ip route add 10.78.$i.0/24 dev eth$i; ip -n other route add 10.77.$i.0/24 dev $there
done`

// onTwoHosts runs a rank on each host with its devices, after some more commands. It prints rank 0's report, an empty
// line, and the bytes that eth0 and eth1 have sent, and then received.
func onTwoHosts(t *testing.T, before, flags, ours, theirs string) *process {
	script := twoHosts + before + `
RANK=1 ip netns exec other "$0" $FLAGS --net-devices "$THEIRS" 2>/dev/null &
RANK=0 "$0" $FLAGS --net-devices "$OURS"; wait $!
printf '\n\n'; cat /sys/class/net/eth[01]/statistics/tx_bytes /sys/class/net/eth[01]/statistics/rx_bytes`
	flags = "run --json --device cpu --bind none --tokens 4 --iters 8 --warmup 0 " + flags + " --store dir:" + t.TempDir()
	return inContainer(t, "64m", script, "WORLD_SIZE=2", "FLAGS="+flags, "OURS="+ours, "THEIRS="+theirs)
}

func TestChannelsSpreadOverTheLinksThatBothRanksName(t *testing.T) {
	t.Parallel()
	const both, first, second = "from eth0 to its eth1, and from eth1 to its eth0", "from eth0 to its eth1", "from eth1 to its eth0"
	const unplugged = "ip link add eth2 type veth; ip address add 10.77.2.1/24 dev eth2; ip link set eth2 up"
	for name, c := range map[string]struct {
		before, flags, ours, theirs, pairs string
		shares                             [2]float64
	}{
		"channels":                 {"", "--channels 4", "eth0,eth1", "eth0,eth1", both, [2]float64{0.5, 0.5}},
		"workers, with loopback":   {"", "--transport tcp --workers 2", "lo,eth0,eth1", "eth1,eth0,lo", both, [2]float64{0.5, 0.5}},
		"routed":                   {routed, "--channels 2", "eth0,eth1", "eth1,eth0", both, [2]float64{0.5, 0.5}},
		"a peer with one link":     {"ip -n other address flush dev eth1", "--channels 2", "eth0,eth1", "eth0", second, [2]float64{0, 1}},
		"a link without a carrier": {unplugged, "--transport tcp --channels 2", "eth2,eth0,eth1", "eth0,eth1", both, [2]float64{0.5, 0.5}},
		"one channel":              {"", "", "eth0,eth1", "eth0,eth1", first, [2]float64{1, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			report, counters, _ := strings.Cut(onTwoHosts(t, c.before, c.flags, c.ours, c.theirs).succeeds(), "\n\n")
			r := decode[wayReport](t, report)
			assert.True(t, r.Verified)
			assert.Equal(t, "tcp", r.Peers[0].Way)
			assert.True(t, strings.HasSuffix(r.Peers[0].Reason, "the channels go "+c.pairs), r.Peers[0].Reason)

			var sent, received [2]float64
			_, err := fmt.Fscan(strings.NewReader(counters), &sent[0], &sent[1], &received[0], &received[1])
			require.NoError(t, err)
			for i, share := range c.shares {
				assert.InDelta(t, share, sent[i]/(sent[0]+sent[1]), 0.1, "sent: %v", sent)
				assert.InDelta(t, share, received[i]/(received[0]+received[1]), 0.1, "received: %v", received)
			}
		})
	}
}

func TestAPairOfDevicesWithNoRouteIsNamed(t *testing.T) {
	t.Parallel()
	const unrouted = "\nip route delete 10.78.1.0/24; ip -n other route delete 10.77.1.0/24"
	onTwoHosts(t, routed+unrouted, "--channels 2", "eth0,eth1", "eth1,eth0").fails(2, "UCX finds no path", "from eth1 to its eth0")
}

func TestRanksOnOneHostShareMemoryWhateverDevicesTheyName(t *testing.T) {
	t.Parallel()
	script := twoHosts + `RANK=1 "$0" $FLAGS --net-devices eth1,eth0 2>/dev/null & RANK=0 "$0" $FLAGS --net-devices eth0,eth1; wait $!`
	p := inContainer(t, "64m", script, "WORLD_SIZE=2", "FLAGS="+brief+" --json --channels 2 --store dir:"+t.TempDir())
	r := decode[wayReport](t, p.succeeds())
	assert.True(t, r.Verified)
	assert.Equal(t, "shm", r.Peers[0].Way)
}
