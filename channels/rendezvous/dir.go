//go:build unix

package rendezvous

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/epmesh/epmesh/channels/rendezvous/internal/storekey"
)

// lockName is the file that a writer locks, fills with the new value and renames to the key.
// The one rename publishes the value and gives up the lock, and the next writer takes over
// whatever a killed one left. No key has a dot.
const lockName = ".lock"

// Dir returns a store that keeps one file for each key in the directory path/epmesh-JOB.
// Any job name of moderate length will do; the empty one means "default".
//
// The job's directory is private to the user. Dir refuses one that belongs to another user,
// is a symbolic link or is writable by others, and closes one that others could only read.
// Path itself may be shared, as /tmp is, and is created private if it is missing.
//
// A process may be killed at any point without leaving a lock held or a value half written.
// Once every key has been deleted, the job's directory is empty.
//
// Ranks on several hosts need a file system whose flock and file names are coherent between
// them. For NFS, that takes working locks (neither nolock nor local_lock) and the mount option
// lookupcache=none. Without such a file system, use the etcd store.
func Dir(path, job string) (Store, error) {
	if path == "" {
		return nil, errors.New("rendezvous: the directory's path is empty: name one that all ranks can reach")
	}
	name, err := storekey.Job(job)
	if err != nil {
		return nil, fmt.Errorf("rendezvous: %w", err)
	}
	if path, err = filepath.Abs(path); err != nil {
		return nil, fmt.Errorf("rendezvous: %w", err)
	}
	d := directory(filepath.Join(path, "epmesh-"+name))
	root, err := d.create()
	if err != nil {
		return nil, d.wrap(err)
	}
	return d, d.wrap(root.Close())
}

// directory is the path of a job's directory. Each call opens and checks it afresh, so the
// store needs no Close, and notices a directory that was removed or replaced.
type directory string

// readers bounds the reads in progress. Each takes two file descriptors, and a rank looks for all its peers at once.
var readers = make(chan struct{}, 4)

func (d directory) Get(ctx context.Context, key string) ([]byte, error) {
	if err := checkCall(ctx, key); err != nil {
		return nil, err
	}
	select {
	case readers <- struct{}{}:
		defer func() { <-readers }()
	case <-ctx.Done():
		return nil, d.wrap(ctx.Err())
	}
	root, err := d.open()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, d.wrap(err)
	}
	defer root.Close()
	value, err := readValue(root, key)
	return value, d.wrap(err)
}

func (d directory) Swap(ctx context.Context, key string, old, value []byte) (bool, error) {
	if err := checkCall(ctx, key, old, value); err != nil {
		return false, err
	}
	root, err := d.create()
	if err != nil {
		return false, d.wrap(err)
	}
	defer root.Close()
	swapped, err := swapFile(ctx, root, key, old, value)
	return swapped, d.wrap(err)
}

func (d directory) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("rendezvous: directory %s: %w", string(d), err)
}

func (d directory) create() (*os.Root, error) {
	if err := os.MkdirAll(filepath.Dir(string(d)), 0o700); err != nil {
		return nil, err
	}
	if err := os.Mkdir(string(d), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return d.open()
}

// open returns the directory once it is known to be private.
func (d directory) open() (*os.Root, error) {
	info, err := os.Lstat(string(d))
	if err != nil {
		return nil, err
	}
	if err := checkPrivate(info); err != nil {
		return nil, fmt.Errorf("%w: remove it, or use another path or job name", err)
	}
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return nil, err
	}
	opened, err := root.Stat(".")
	switch {
	case err != nil:
	case !os.SameFile(info, opened):
		err = errors.New("it was replaced while being opened")
	case opened.Mode().Perm() != 0o700:
		err = root.Chmod(".", 0o700)
	}
	if err != nil {
		root.Close()
		return nil, err
	}
	return root, nil
}

func checkPrivate(info fs.FileInfo) error {
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	switch {
	case info.Mode()&fs.ModeSymlink != 0:
		return errors.New("it is a symbolic link")
	case !info.IsDir():
		return errors.New("it is not a directory")
	case owner != os.Geteuid():
		return fmt.Errorf("it belongs to user %d but this is user %d", owner, os.Geteuid())
	case info.Mode().Perm()&0o022 != 0:
		return fmt.Errorf("it has mode %#o, so others may have written to it", info.Mode().Perm())
	}
	return nil
}

// readValue takes an empty file, which a power cut can leave, for an absent key.
func readValue(root *os.Root, key string) ([]byte, error) {
	value, err := root.ReadFile(key)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(value) == 0 {
		return nil, nil
	}
	return value, err
}

func swapFile(ctx context.Context, root *os.Root, key string, old, value []byte) (bool, error) {
	file, err := lock(ctx, root)
	if err != nil {
		return false, err
	}
	renamed := false
	defer func() {
		if !renamed {
			_ = root.Remove(lockName) // if it stays, the next writer takes it over
		}
		// A child that is being started shares the descriptor, so closing may not unlock.
		_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
		file.Close()
	}()

	current, err := readValue(root, key)
	if err != nil || !bytes.Equal(current, old) {
		return false, err
	}
	if value == nil {
		if err := root.Remove(key); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return false, err
		}
		return true, nil
	}
	if _, err := file.Write(value); err != nil {
		return false, err
	}
	if err := file.Truncate(int64(len(value))); err != nil { // also makes NFS flush the write
		return false, err
	}
	if err := root.Rename(lockName, key); err != nil {
		return false, err
	}
	renamed = true
	return true, nil
}

// lock waits for the lock file. It polls, because a blocking flock cannot be cancelled.
func lock(ctx context.Context, root *os.Root) (*os.File, error) {
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if file, err := tryLock(root); file != nil || err != nil {
			return file, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("waiting for another process to release its lock: %w", ctx.Err())
		case <-time.After(pause):
		}
	}
}

// tryLock returns nil if another writer holds the lock, or has just moved the file away.
func tryLock(root *os.Root) (*os.File, error) {
	file, err := root.OpenFile(lockName, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	var locked, named fs.FileInfo
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		locked, err = file.Stat()
	}
	if err == nil {
		named, err = root.Lstat(lockName)
	}
	if err == nil && os.SameFile(locked, named) {
		return file, nil
	}
	file.Close()
	if err == nil || errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, unix.EINTR) || errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return nil, fmt.Errorf("locking %s: %w", lockName, err)
}
