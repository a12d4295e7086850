//go:build unix

package rendezvous_test

import (
	"bufio"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/channels/rendezvous"
	"github.com/epmesh/epmesh/channels/rendezvous/internal/storetest"
)

const writerVariable = "EPMESH_TEST_WRITER_DIR"

func TestMain(m *testing.M) {
	if path := os.Getenv(writerVariable); path != "" {
		fmt.Fprintln(os.Stderr, countUntilKilled(path))
		os.Exit(1)
	}
	m.Run()
}

// countUntilKilled prints a line for each increment that it has made.
func countUntilKilled(path string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	store, err := rendezvous.Dir(path, "")
	for err == nil {
		if err = storetest.Increment(ctx, store, "count"); err == nil {
			_, err = fmt.Println()
		}
	}
	return err
}

func openDir(t *testing.T, path, job string) rendezvous.Store {
	t.Helper()
	store, err := rendezvous.Dir(path, job)
	require.NoError(t, err)
	return store
}

func mode(t *testing.T, path ...string) fs.FileMode {
	t.Helper()
	info, err := os.Stat(filepath.Join(path...))
	require.NoError(t, err)
	return info.Mode().Perm()
}

func TestDirKeepsTheContract(t *testing.T) {
	path := t.TempDir()
	storetest.Run(t, func(t *testing.T, job string) rendezvous.Store { return openDir(t, path, job) })
}

func TestDirIsPrivate(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new")
	storetest.Set(t, openDir(t, path, ""), "k", nil, []byte("v"))
	assert.EqualValues(t, 0o700, mode(t, path))
	assert.EqualValues(t, 0o700, mode(t, path, "epmesh-default"))
	assert.EqualValues(t, 0o600, mode(t, path, "epmesh-default", "k"))

	require.NoError(t, os.Chmod(path, 0o777))
	require.NoError(t, os.Chmod(filepath.Join(path, "epmesh-default"), 0o755))
	storetest.Holds(t, openDir(t, path, "default"), "k", []byte("v"))
	assert.EqualValues(t, 0o777, mode(t, path))
	assert.EqualValues(t, 0o700, mode(t, path, "epmesh-default"))
}

func TestDirRefusesADirectoryThatItCannotTrust(t *testing.T) {
	for want, spoil := range map[string]func(t *testing.T, dir string) error{
		"mode 0777": func(_ *testing.T, dir string) error { return os.Chmod(dir, 0o777) },
		"symbolic link": func(t *testing.T, dir string) error {
			require.NoError(t, os.Remove(dir))
			return os.Symlink(t.TempDir(), dir)
		},
		"not a directory": func(t *testing.T, dir string) error {
			require.NoError(t, os.Remove(dir))
			return os.WriteFile(dir, nil, 0o600)
		},
		"belongs to user": func(t *testing.T, dir string) error {
			if err := os.Chown(dir, os.Geteuid()+1, -1); err != nil {
				t.Skipf("giving a directory away takes root: %v", err)
			}
			return nil
		},
	} {
		t.Run(strings.Fields(want)[0], func(t *testing.T) {
			path := t.TempDir()
			earlier := openDir(t, path, "job")
			require.NoError(t, spoil(t, filepath.Join(path, "epmesh-job")))
			_, err := rendezvous.Dir(path, "job")
			assert.ErrorContains(t, err, want)
			_, err = earlier.Get(t.Context(), "k")
			assert.ErrorContains(t, err, want)
		})
	}
}

func TestDirRefusesBadNames(t *testing.T) {
	_, err := rendezvous.Dir(t.TempDir(), strings.Repeat("j", 300))
	assert.ErrorContains(t, err, "use a shorter one")
	_, err = rendezvous.Dir("", "job")
	assert.ErrorContains(t, err, "path is empty")
}

func TestDirOutlivesTheRemovalOfItsDirectory(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new")
	store := openDir(t, path, "")
	require.NoError(t, os.RemoveAll(path))
	storetest.Holds(t, store, "k", nil)
	storetest.Set(t, store, "k", nil, []byte("v"))
}

func TestDirWaitsForALockOnlyToWriteAndOnlyWithinTheContext(t *testing.T) {
	path := t.TempDir()
	store := openDir(t, path, "")
	storetest.Set(t, store, "k", nil, []byte("v"))
	holder, err := os.OpenFile(filepath.Join(path, "epmesh-default", ".lock"), os.O_RDWR|os.O_CREATE, 0o600)
	require.NoError(t, err)
	require.NoError(t, unix.Flock(int(holder.Fd()), unix.LOCK_EX))
	_, err = holder.WriteString("half of a value")
	require.NoError(t, err)

	storetest.Holds(t, store, "k", []byte("v"))
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	_, err = store.Swap(ctx, "k", []byte("v"), nil)
	assert.ErrorIs(t, err, context.DeadlineExceeded)

	require.NoError(t, holder.Close())
	storetest.Set(t, store, "k", []byte("v"), []byte("w"))
	storetest.Holds(t, store, "k", []byte("w"))
}

func TestDirStaysAtomicAndTidyWhileProcessesAreKilled(t *testing.T) {
	const writers = 8
	path := t.TempDir()
	reports := make(chan int, writers)
	for i := range writers {
		cmd := exec.Command(os.Args[0])
		cmd.Env = append(os.Environ(), writerVariable+"="+path)
		cmd.Stderr = os.Stderr
		out, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		go func() {
			lines := 0
			for scanner := bufio.NewScanner(out); scanner.Scan(); {
				if lines++; lines == 20+10*i {
					assert.NoError(t, cmd.Process.Kill())
				}
			}
			assert.ErrorContains(t, cmd.Wait(), "killed")
			reports <- lines
		}()
	}
	reported := 0
	for range writers {
		reported += <-reports
	}

	store := openDir(t, path, "")
	value, err := store.Get(t.Context(), "count")
	require.NoError(t, err)
	count, err := strconv.Atoi(string(value))
	require.NoError(t, err)
	assert.GreaterOrEqual(t, count, reported)
	assert.LessOrEqual(t, count, reported+writers, "each writer may die between an increment and its report")

	storetest.Set(t, store, "count", value, nil)
	left, err := os.ReadDir(filepath.Join(path, "epmesh-default"))
	require.NoError(t, err)
	assert.Empty(t, left)
}
