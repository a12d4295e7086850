package ucx

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const inChild = "EPMESH_TEST_CHILD"

// again runs the test in a process of its own, after some shell commands, and returns its standard output.
func again(t *testing.T, before string) string {
	child := exec.CommandContext(t.Context(), "sh", "-c", before+`exec "$0" "$1"`, os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), inChild+"=1", "UCX_LOG_FILE=")
	output, err := child.Output()
	require.NoError(t, err, "%s", output)
	return string(output)
}

func TestAnotherUserOfUCXKeepsItsOwnLog(t *testing.T) {
	if os.Getenv(inChild) == "" {
		output := again(t, "")
		assert.Regexp(t, `UCX +WARN.*'their_device'`, output)
		assert.NotContains(t, output, "our_device")
		return
	}
	var log bytes.Buffer
	logger.Store(slog.New(slog.NewTextHandler(&log, nil)))
	// UCX logs an error if it has none of the devices. newContext calls it as any other user would.
	_, err := openContext(map[string]string{"TLS": "tcp", "NET_DEVICES": "our_device"})
	require.Error(t, err)
	_, err = newContext(map[string]string{"TLS": "tcp", "NET_DEVICES": "their_device"})
	require.Error(t, err)
	assert.Contains(t, log.String(), "our_device")
	assert.NotContains(t, log.String(), "their_device")
}

func TestLoadingUCXLeavesAnIgnoredHangUpIgnored(t *testing.T) {
	if os.Getenv(inChild) != "" {
		fmt.Println("ignored:", signal.Ignored(syscall.SIGHUP))
		return
	}
	assert.Contains(t, again(t, "trap '' HUP; "), "ignored: true")
	assert.Contains(t, again(t, "trap '' HUP; UCX_DEBUG_SIGNO=HUP "), "ignored: false", "unless UCX is asked to take it")
}
