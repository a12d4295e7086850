package safetensors

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/epmesh/epmesh/internal/dtype"
)

func written(t *testing.T, tensors ...Tensor) *File {
	path := filepath.Join(t.TempDir(), "out")
	require.NoError(t, Write(path, tensors))
	f, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	return f
}

func TestEveryTypeHasTheFormatsNameAndSize(t *testing.T) {
	for elementType := dtype.I16; elementType.Size() > 0; elementType++ {
		want := Tensor{"x", elementType, []int{3, 1}, bytes.Repeat([]byte("abc"), elementType.Size())}
		f := written(t, want)
		assert.Equal(t, []Info{{"x", elementType, elementType.String(), want.Shape, int64(len(want.Data))}}, f.Tensors())
		got, err := f.Read("x")
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestReadingATensorThatIsGoneSaysWhy(t *testing.T) {
	f := written(t, Tensor{"x", dtype.U8, nil, []byte{1}})
	_, err := f.Read("y")
	assert.ErrorContains(t, err, `no tensor "y"`)
	require.NoError(t, os.Truncate(f.path, 10))
	_, err = f.Read("x")
	assert.ErrorContains(t, err, "truncated after it was opened")
}
