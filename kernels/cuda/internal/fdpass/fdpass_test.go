package fdpass

import (
	"crypto/rand"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheTicketGetsTheDescriptor(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	server, err := Serve(int(w.Fd()))
	require.NoError(t, err)

	_, err = Fetch(Ticket{Socket: server.Ticket.Socket, Password: rand.Text()})
	assert.Error(t, err)

	fd, err := Fetch(server.Ticket)
	require.NoError(t, err)
	require.NoError(t, server.Close())
	require.NoError(t, w.Close())
	fetched := os.NewFile(uintptr(fd), "pipe")
	_, err = fetched.WriteString("through")
	require.NoError(t, err)
	require.NoError(t, fetched.Close())
	got, err := io.ReadAll(r)
	require.NoError(t, err)
	assert.Equal(t, "through", string(got))

	_, err = Fetch(server.Ticket)
	assert.Error(t, err, "after Close")
}

func TestAServerOutlastsErrorsOfAccept(t *testing.T) {
	server, err := Serve(int(os.Stdin.Fd()))
	require.NoError(t, err)
	defer server.Close()

	// A deadline that has passed fails every accept, as a full table of descriptors does.
	require.NoError(t, server.listener.SetDeadline(time.Unix(1, 0)))
	time.Sleep(5 * acceptPause)
	require.NoError(t, server.listener.SetDeadline(time.Time{}))

	fd, err := Fetch(server.Ticket)
	require.NoError(t, err)
	require.NoError(t, os.NewFile(uintptr(fd), "fetched").Close())
}
