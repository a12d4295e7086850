package mesh

import (
	"bytes"
	"encoding/json"
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/channels/inproc"
	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/internal/mesh/link"
)

// The frames that are read from any bytes encode to those same bytes.
func FuzzFrame(f *testing.F) {
	f.Add(appendFrame(appendFrame(nil, "topic", []byte("body")), "", nil))
	f.Add(appendFrame(nil, "topic", []byte("body"))[:7])
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, stream []byte) {
		in, again := bytes.NewReader(stream), []byte{}
		for {
			topic, body, err := readFrame(in)
			if err != nil {
				break
			}
			again = appendFrame(again, topic, body)
		}
		require.True(t, bytes.HasPrefix(stream, again))
	})
}

// No bytes that were fixed beforehand pass for a proof, not even those of a real handshake.
func FuzzProof(f *testing.F) {
	c, nonces := credentials{"token", "secret"}, make([]byte, 2*nonceBytes)
	f.Add(append(append([]byte(magic), nonces[:nonceBytes]...), c.proof("caller", nonces)...))
	f.Add(append(nonces[:nonceBytes:nonceBytes], c.proof("listener", nonces)...))
	f.Add([]byte(magic))
	f.Fuzz(func(t *testing.T, heard []byte) {
		type line struct {
			io.Reader
			io.Writer
		}
		var said bytes.Buffer
		require.Error(t, c.proveAsListener(line{bytes.NewReader(heard), &said}))
		require.LessOrEqual(t, said.Len(), nonceBytes)
		require.Error(t, c.proveAsCaller(line{bytes.NewReader(heard), io.Discard}))
	})
}

// A caller that has proved itself becomes a peer only with a rank and settings that fit, whatever else it sends.
func FuzzHello(f *testing.F) {
	settings := []link.Setting{{Name: "wire version", Value: "1"}, {Name: "MaxRanks", Value: "3"}, {Name: "transport", Value: "inproc"}}
	for _, rank := range []int{-1, 0, 1, 3} {
		f.Add(Encode(hello{Rank: rank, Settings: settings}), appendFrame(appendFrame(nil, topicProbe, nil), "unheard of", []byte("x")))
	}
	f.Add(Encode(hello{Rank: 1, Settings: settings[1:]}), []byte{})
	f.Add(Encode(hello{Rank: 2, Settings: settings}), []byte{0xff, 0xff, 0xff, 0xff, 0xff})
	f.Add([]byte(`{"Rank":1e99}`), []byte{})
	f.Fuzz(func(t *testing.T, body, after []byte) {
		network := &inproc.Network{}
		driver, err := network.NewDriver(link.Options{})
		require.NoError(t, err)
		m, err := Open(t.Context(), Config{
			MaxRanks: 3, Members: []int{0}, Store: rendezvous.Memory(), Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
		}, driver)
		require.NoError(t, err)
		defer m.Close()

		var own record
		require.NoError(t, json.Unmarshal(m.record, &own))
		conn, err := m.call(t.Context(), own)
		require.NoError(t, err)
		defer conn.Close()
		_, err = conn.Write(appendFrame(nil, topicHello, body))
		require.NoError(t, err)

		var said hello
		var reply welcome
		fits := json.Unmarshal(body, &said) == nil && (said.Rank == 1 || said.Rank == 2) && Compare(0, m.settings, 1, said.Settings) == nil
		require.Equal(t, fits, readJSON(conn, topicWelcome, &reply) == nil && !reply.Crossed)
		for i := 0; fits && i < 2; i++ {
			require.NoError(t, readJSON(conn, topicReady, new(bool)))
			require.NoError(t, writeJSON(conn, topicReady, true))
		}
		_, _ = conn.Write(after) // the mesh may hang up first
		if !fits {
			require.Empty(t, m.Peers())
		}
	})
}
