package ucx

import (
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/rendezvous"
)

func TestARankThatComesLateIsRefusedBeforeDescriptorsRunOut(t *testing.T) {
	const maxRanks = 16
	connect := func(dir string, members ...int) (*channels.Mesh, error) {
		store, err := rendezvous.Dir(dir, "room")
		require.NoError(t, err)
		return channels.Connect(t.Context(), channels.Config{
			Rank: members[0], Members: members, MaxRanks: maxRanks, Store: store, Transport: Transport{Way: TCP, Channels: 8, Devices: "lo"},
		})
	}
	if dir := os.Getenv("FIRST_RANKS_STORE"); dir != "" {
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: 64}))
		first, err := connect(dir, 0)
		require.NoError(t, err)
		_, _ = io.ReadAll(os.Stdin)
		assert.NotEmpty(t, first.Peers(), "those that came in time stay")
		require.NoError(t, first.Close())
		return
	}
	dir := t.TempDir()
	first := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	first.Env, first.Stdout, first.Stderr = append(os.Environ(), "FIRST_RANKS_STORE="+dir), t.Output(), t.Output()
	stdin, err := first.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, first.Start())
	for rank := 1; rank < maxRanks && err == nil; rank++ {
		var late *channels.Mesh
		if late, err = connect(dir, rank, 0); err == nil {
			defer late.Close()
		}
	}
	assert.Regexp(t, `rank 0 has no room for rank [2-9]: connecting may take \d+ file descriptors but the limit is 64`, err)
	stdin.Close()
	assert.NoError(t, first.Wait())
}
