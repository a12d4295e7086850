package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/examples/safetensors"
)

func TestEveryRankGetsTheCheckpoint(t *testing.T) {
	tensors := []safetensors.Tensor{
		{Name: "a", DType: "U8", Shape: []int{3}, Data: []byte{1, 2, 3}},
		{Name: "b", DType: "F32", Shape: []int{2}, Data: []byte("12345678")},
		{Name: "c", DType: "BF16", Shape: []int{1000, 7}, Data: bytes.Repeat([]byte("fourteen bytes"), 1000)},
	}
	path, digest := filepath.Join(t.TempDir(), "model.safetensors"), sha256.New()
	require.NoError(t, safetensors.Write(path, tensors))
	for _, tensor := range tensors {
		fmt.Fprintln(digest, tensor.Name, tensor.DType, tensor.Shape)
		digest.Write(tensor.Data)
	}
	want := fmt.Sprintf("rank 1: %s\nrank 2: %[1]s\n", fmt.Sprintf("3 tensors, 14011 bytes, SHA-256 %x", digest.Sum(nil)))
	for _, tcp := range []bool{false, true} {
		var out strings.Builder
		require.NoError(t, run(t.Context(), options{path, 3, 4096, tcp}, &out))
		assert.Equal(t, want, out.String())
	}
	assert.ErrorContains(t, run(t.Context(), options{path, 2, 10, false}, io.Discard), "BucketBytes is 10")
	assert.ErrorIs(t, run(t.Context(), options{path + ".absent", 2, 4096, false}, io.Discard), os.ErrNotExist)
}
