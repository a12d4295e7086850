package tests

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type cost struct {
	Launches         int
	PeerReadBytes    int `json:"peer_read_bytes"`
	PeerWrittenBytes int `json:"peer_written_bytes"`
	PeerPolls        int `json:"peer_polls"`
	PeerRowBytes     int `json:"peer_row_bytes"`
}

func costOf(t *testing.T, flags string, paths ...string) cost {
	t.Helper()
	report := decode[runReport](t, start(t, epbenchSim(t), args("run --json --device cuda-sim --iters 1 "+flags, paths...)).succeeds())
	require.True(t, report.Verified)
	require.NotNil(t, report.Cost)
	return *report.Cost
}

func TestARoundOfEightRanksIsFourLaunchesAndReadsOnlyRowsFromPeers(t *testing.T) {
	for _, tokens := range []int{1, 128} {
		for _, flags := range []string{"", "--phased", "--copy-out --layout batched", "--phased --copy-out --graph"} {
			t.Run(fmt.Sprint(tokens, " tokens ", flags), func(t *testing.T) {
				t.Parallel()
				got := costOf(t, fmt.Sprintf("--ranks 8 --hidden 128 --tokens %d %s", tokens, flags))
				assert.Equal(t, 4, got.Launches)
				assert.Zero(t, got.PeerPolls)
				assert.Positive(t, got.PeerRowBytes)
				assert.Equal(t, got.PeerRowBytes, got.PeerReadBytes)
				assert.Positive(t, got.PeerWrittenBytes)
			})
		}
	}
}

func TestABudgetTakesSixLaunchesAndStillPollsNoPeer(t *testing.T) {
	t.Parallel()
	got := costOf(t, "--ranks 3 --hidden 128 --tokens 4 --multiprocessors 2 --combine local")
	assert.Equal(t, 6, got.Launches)
	assert.Zero(t, got.PeerPolls)
	assert.Equal(t, got.PeerRowBytes, got.PeerReadBytes)
}

func TestCostCountsPeersMemoryHoweverItIsMapped(t *testing.T) {
	t.Parallel()
	// Every token names one expert on rank 0, and two on rank 1.
	trace := writeFile(t, "trace.jsonl", []byte(`{"topk_ids": [0, 2, 3]}`+"\n"))
	const layer = " --ranks 2 --tokens 5 --hidden 256 --experts 4 --routing"
	want := costOf(t, "--phased --window device"+layer, trace)
	assert.Equal(t, 5*(256+2*4)+5*2*(2*256), want.PeerRowBytes)
	assert.Equal(t, want.PeerRowBytes, want.PeerReadBytes)

	for _, path := range []string{
		"--phased --window host --graph", "--transport inproc --window host", "--transport shm --window host", "--transport shm --window device --graph",
	} {
		assert.Equal(t, want, costOf(t, path+layer, trace), path)
	}
	// A peer that is sent copies shows none of its memory.
	assert.Equal(t, cost{Launches: want.Launches, PeerRowBytes: want.PeerRowBytes}, costOf(t, "--transport tcp"+layer, trace))
}
