package ucx

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// leaveSegments makes an empty segment and one with data, and waits to be killed.
func leaveSegments(t *testing.T) {
	for _, data := range []string{"", "data"} {
		id, err := unix.SysvShmGet(unix.IPC_PRIVATE, 4096, unix.IPC_CREAT|0o600)
		require.NoError(t, err)
		memory, err := unix.SysvShmAttach(id, 0, 0)
		require.NoError(t, err)
		copy(memory, data)
		fmt.Println(id)
	}
	_, _ = io.ReadAll(os.Stdin)
}

func TestOnlyAnEndedPeersEmptySegmentsAreRemoved(t *testing.T) {
	if os.Getenv("LEAVE_SEGMENTS") != "" {
		leaveSegments(t)
		return
	}
	peer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	peer.Env = append(os.Environ(), "LEAVE_SEGMENTS=1")
	_, err := peer.StdinPipe()
	require.NoError(t, err)
	out, err := peer.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, peer.Start())
	var empty, full int
	_, err = fmt.Fscan(out, &empty, &full)
	require.NoError(t, err)
	exists := func(id int) bool {
		_, err := unix.SysvShmCtl(id, unix.IPC_STAT, &unix.SysvShmDesc{})
		return err == nil
	}
	t.Cleanup(func() {
		for _, id := range []int{empty, full} {
			_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil)
		}
	})

	var ours, elsewhere orphans
	ours.watch(process{thisProcess().Namespace, peer.Process.Pid})
	elsewhere.watch(process{"another namespace", peer.Process.Pid})
	ours.sweep()
	require.NoError(t, peer.Process.Kill())
	require.Error(t, peer.Wait())
	elsewhere.sweep()
	require.True(t, exists(empty))
	ours.sweep()
	require.False(t, exists(empty))
	require.True(t, exists(full))
}
