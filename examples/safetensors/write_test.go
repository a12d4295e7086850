package safetensors

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryTypeIsWrittenAlignedAndReadBack(t *testing.T) {
	tensors := []Tensor{
		{"scalar", "U8", []int{}, []byte{7}},
		{"empty", "F32", []int{0, 5}, []byte{}},
	}
	for name, size := range elementBytes {
		data := bytes.Repeat([]byte{byte(len(tensors))}, 3*size)
		tensors = append(tensors, Tensor{name, name, []int{3, 1}, data})
	}
	path := filepath.Join(t.TempDir(), "out")
	require.NoError(t, Write(path, tensors))
	f := opened(t, path)
	assert.Len(t, f.Tensors(), len(tensors))
	for _, want := range tensors {
		assert.Equal(t, want, read(t, f, want.Name))
		assert.Zero(t, f.entries[want.Name].offset%int64(elementBytes[want.DType]), want.Name)
	}
}

func TestANewFileFollowsTheUmaskAndAReplacedOneKeepsItsMode(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	for path, want := range map[string]os.FileMode{filepath.Join(t.TempDir(), "new"): 0o644, saved(t, "old"): 0o600} {
		require.NoError(t, Write(path, []Tensor{{"x", "U8", nil, []byte{1}}}))
		stat, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, want, stat.Mode())
	}
}

func TestAFailedWriteLeavesTheOldFileAndNothingElse(t *testing.T) {
	path, x := saved(t, "old"), Tensor{"x", "U8", []int{1}, []byte{1}}
	for cause, tensors := range map[string][]Tensor{
		"repeated":                 {x, x},
		"reserved":                 {{metadataKey, "U8", nil, []byte{1}}},
		"no known type":            {{Name: "x"}},
		"negative":                 {{"x", "U8", []int{-1}, nil}},
		"takes 8 bytes, but has 1": {{"x", "F32", []int{2}, []byte{1}}},
	} {
		assert.ErrorContains(t, Write(path, tensors), cause)
	}
	assert.ErrorContains(t, Write(filepath.Dir(path), nil), "name a regular file")

	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: limit.Max}))
	err := Write(path, []Tensor{{"x", "U8", []int{2 << 20}, make([]byte, 2<<20)}})
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))
	assert.ErrorIs(t, err, syscall.EFBIG)

	contents, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, "old", string(contents))
	files, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	assert.Len(t, files, 1)
}

func TestWriteFollowsALink(t *testing.T) {
	target, link := filepath.Join(t.TempDir(), "target"), filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.WriteFile(target, nil, 0o600))
	require.NoError(t, os.Symlink(target, link))
	require.NoError(t, Write(link, []Tensor{{"x", "U8", []int{5}, []byte("fresh")}}))
	written, err := os.ReadFile(target)
	require.NoError(t, err)
	assert.Contains(t, string(written), "fresh")
}
