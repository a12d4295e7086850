package textfile

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func file(t *testing.T, data string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(data), 0o600))
	return path
}

func TestEveryEncodingAndLineEndingGivesTheSameText(t *testing.T) {
	for _, data := range []string{
		"a\né", "a\r\né", "a\ré", "\ufeffa\n\ufeffé",
		"\xff\xfea\x00\r\x00\n\x00\xe9\x00", "\xfe\xff\x00a\x00\n\x00\xe9", "a\x00\n\x00\xe9\x00", "\x00a\x00\n\x00\xe9",
	} {
		text, err := Read(file(t, data))
		require.NoError(t, err, "%q", data)
		assert.Equal(t, "a\né", string(text), "%q", data)
	}
}

func TestBinaryFileIsNamedForWhatItIs(t *testing.T) {
	for data, want := range map[string]Binary{
		"\x1f\x8b\x08": Gzip, "PK\x03\x04\x00\x00": Zip, "\x80\x04\x95": Pickle, "\x93NUMPY\x01\x00": NumPy,
		"\x80\x00\x00\x00\x00\x00\x00\x00{}": Safetensors, "\x7fELF\x02\x01\x01\x00": Unknown,
	} {
		_, err := Read(file(t, data))
		assert.Equal(t, want, err, "%q", data)
	}
}

func TestErrorsLeaveThePathToTheCaller(t *testing.T) {
	_, err := Read(filepath.Join(t.TempDir(), "absent"))
	require.ErrorIs(t, err, fs.ErrNotExist)
	assert.NotContains(t, err.Error(), "absent")
	_, err = Read(t.TempDir())
	require.EqualError(t, err, "is a directory")
	_, err = Read(file(t, "\ufeff \r\n"))
	assert.EqualError(t, err, "the file is empty")
}

func TestTextBeyondTheLimitIsRefused(t *testing.T) {
	_, err := read(file(t, strings.Repeat("a", 1024)), 1024)
	require.NoError(t, err)
	_, err = read(file(t, strings.Repeat("a", 1025)), 1024)
	require.ErrorContains(t, err, "limit of 1.0 KiB")
	_, err = read(file(t, "\xff\xfe"+strings.Repeat("\xac\x20", 500)), 1024) // Each euro sign grows to three bytes.
	assert.ErrorContains(t, err, "limit of 1.0 KiB")
}
