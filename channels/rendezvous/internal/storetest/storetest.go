// Package storetest checks that a rendezvous store keeps the interface's contract.
package storetest

import (
	"bytes"
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/epmesh/epmesh/channels/rendezvous"
)

// Run runs the suite. Open returns a handle on the named job's store: handles on one job
// share their keys, and a job not named before is empty.
func Run(t *testing.T, open func(t *testing.T, job string) rendezvous.Store) {
	run := func(name string, test func(t *testing.T, a, b rendezvous.Store)) {
		t.Run(name, func(t *testing.T) { test(t, open(t, name), open(t, name)) })
	}
	run("SwapsOnlyWhatItExpects", swapsOnlyWhatItExpects)
	run("KeepsItsOwnCopyOfAnyBytes", keepsItsOwnCopyOfAnyBytes)
	run("RefusesBadKeysAndValues", refusesBadKeysAndValues)
	run("FailsOnceTheContextHasEnded", failsOnceTheContextHasEnded)
	run("LosesNoConcurrentUpdate", losesNoConcurrentUpdate)
	t.Run("KeepsJobsApart", func(t *testing.T) {
		for _, job := range []string{"a", "a/b", "a%2Fb", "..", ".", "../a", "a b", "\x00\n", "作业"} {
			Set(t, open(t, job), "b", nil, []byte(job))
			Holds(t, open(t, job), "b", []byte(job))
		}
	})
}

// Set swaps old for value, and ends the test unless that succeeds.
func Set(t *testing.T, s rendezvous.Store, key string, old, value []byte) {
	t.Helper()
	swapped, err := s.Swap(bounded(t), key, old, value)
	require.NoError(t, err)
	require.True(t, swapped, "key %s did not hold %q", key, old)
}

// Holds ends the test unless key has the value want, or none if want is nil.
func Holds(t *testing.T, s rendezvous.Store, key string, want []byte) {
	t.Helper()
	got, err := s.Get(bounded(t), key)
	require.NoError(t, err)
	require.Equal(t, want, got)
}

// Increment adds one to the decimal number under key, where an absent key counts as zero.
func Increment(ctx context.Context, s rendezvous.Store, key string) error {
	for {
		old, err := s.Get(ctx, key)
		n := 0
		if old != nil {
			n, err = strconv.Atoi(string(old))
		}
		if err != nil {
			return err
		}
		if swapped, err := s.Swap(ctx, key, old, []byte(strconv.Itoa(n+1))); swapped || err != nil {
			return err
		}
	}
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func swapsOnlyWhatItExpects(t *testing.T, a, b rendezvous.Store) {
	states := [][]byte{nil, []byte("a long value"), []byte("a")}
	for _, current := range states {
		for _, old := range states {
			for _, value := range states {
				Set(t, a, "Rank-0", nil, current)
				swapped, err := b.Swap(bounded(t), "Rank-0", old, value)
				require.NoError(t, err)
				require.Equal(t, bytes.Equal(current, old), swapped, "holds %q, swap %q for %q", current, old, value)
				want := current
				if swapped {
					want = value
				}
				Holds(t, a, "Rank-0", want)
				Holds(t, a, "Rank", nil)
				Set(t, a, "Rank-0", want, nil)
			}
		}
	}
}

func keepsItsOwnCopyOfAnyBytes(t *testing.T, a, b rendezvous.Store) {
	want := make([]byte, 100_000)
	for i := range want {
		want[i] = byte(i)
	}
	given := bytes.Clone(want)
	Set(t, a, "k", nil, given)
	clear(given)
	got, err := b.Get(bounded(t), "k")
	require.NoError(t, err)
	clear(got)
	Holds(t, b, "k", want)
}

func refusesBadKeysAndValues(t *testing.T, a, _ rendezvous.Store) {
	for _, key := range []string{"", "..", "a/b", ".lock", "é", strings.Repeat("k", 300)} {
		_, err := a.Get(bounded(t), key)
		assert.ErrorContains(t, err, "key")
		_, err = a.Swap(bounded(t), key, nil, []byte("v"))
		assert.ErrorContains(t, err, "key")
	}
	_, err := a.Swap(bounded(t), "k", nil, []byte{})
	assert.ErrorContains(t, err, "empty")
}

func failsOnceTheContextHasEnded(t *testing.T, a, b rendezvous.Store) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := a.Get(ctx, "k")
	assert.ErrorIs(t, err, context.Canceled)
	_, err = a.Swap(ctx, "k", nil, []byte("v"))
	assert.ErrorIs(t, err, context.Canceled)
	Holds(t, b, "k", nil)
}

func losesNoConcurrentUpdate(t *testing.T, a, b rendezvous.Store) {
	const each = 25
	writers := []rendezvous.Store{a, a, b, b}
	group, ctx := errgroup.WithContext(bounded(t))
	for _, s := range writers {
		group.Go(func() (err error) {
			for i := 0; i < each && err == nil; i++ {
				err = Increment(ctx, s, "count")
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
	Holds(t, a, "count", []byte(strconv.Itoa(each*len(writers))))
}
