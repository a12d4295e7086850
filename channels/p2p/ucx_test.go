//go:build cgo

package p2p_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels"
	"github.com/epmesh/epmesh/channels/p2p"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/ucx"
)

var ucxWays = map[string]ucx.Transport{
	"shm": {Way: ucx.SHM, Devices: "lo"},
	"tcp": {Way: ucx.TCP, Devices: "lo", Channels: 2},
	"rma": {Way: ucx.RMA, Devices: "lo", Channels: 2},
}

const victimVariable = "EPMESH_TEST_VICTIM"

func TestMain(m *testing.M) {
	if os.Getenv(victimVariable) != "" {
		fmt.Fprintln(os.Stderr, beVictim(os.Args[1], os.Args[2], os.Args[3]))
		os.Exit(1)
	}
	for _, name := range []string{"shm", "tcp", "rma"} {
		ways = append(ways, way{name, func() channels.Transport { return ucxWays[name] }})
	}
	os.Exit(m.Run())
}

func join(ctx context.Context, dir, way string, rank int) (*channels.Mesh, *p2p.Endpoint, error) {
	store, err := rendezvous.Dir(dir, "")
	if err != nil {
		return nil, nil, err
	}
	mesh, err := channels.Connect(ctx, channels.Config{Rank: rank, Ranks: 3, Store: store, Transport: ucxWays[way]})
	if err != nil {
		return nil, nil, err
	}
	e, err := p2p.Open(mesh, p2p.Config{StagingBytes: 4 * mib})
	return mesh, e, err
}

func beVictim(dir, way, kind string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*testTimeout)
	defer cancel()
	_, e, err := join(ctx, dir, way, victim)
	if err != nil {
		return err
	}
	return serve(ctx, e, kind)
}

// surviveSignal makes the victim a process, and sends it a signal.
func surviveSignal(t *testing.T, way, kind string, signal syscall.Signal, want error) {
	dir := t.TempDir()
	process := exec.Command(os.Args[0], dir, way, kind)
	process.Env, process.Stderr = append(os.Environ(), victimVariable+"=1"), t.Output()
	require.NoError(t, process.Start())
	t.Cleanup(func() {
		_ = process.Process.Kill() // it may be dead already
		assert.Error(t, process.Wait())
	})

	meshes, ranks := make([]*channels.Mesh, 3), make([]*p2p.Endpoint, 3)
	requireNone(t, together(2, func(i int) (err error) {
		meshes[2*i], ranks[2*i], err = join(t.Context(), dir, way, 2*i)
		return err
	}))
	defer together(2, func(i int) error { return meshes[2*i].Close() })
	survive(t, ranks, kind, func() {
		assert.NoError(t, process.Process.Signal(signal))
		if signal == syscall.SIGSTOP {
			assert.NoError(t, meshes[0].SetTimeout(time.Second))
		}
	}, want)
	_ = process.Process.Kill() // so that closing does not linger for it
}

func TestAKilledProcessEndsEachKindOfTransfer(t *testing.T) {
	for way := range ucxWays {
		for _, kind := range transferKinds {
			t.Run(way+"/"+kind, func(t *testing.T) { surviveSignal(t, way, kind, syscall.SIGKILL, channels.ErrGone) })
		}
	}
}

func TestAStoppedProcessTimesOut(t *testing.T) {
	if testing.Short() {
		t.Skip("each case waits for a timeout")
	}
	for _, c := range [][2]string{{"shm", "isend"}, {"tcp", "write"}, {"rma", "read"}, {"tcp", "broadcast"}} {
		t.Run(c[0]+"/"+c[1], func(t *testing.T) {
			t.Parallel()
			surviveSignal(t, c[0], c[1], syscall.SIGSTOP, channels.ErrTimeout)
		})
	}
}
