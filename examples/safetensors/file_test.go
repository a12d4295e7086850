package safetensors

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func framed(header, data string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + data
}

func described(name, elementType, shape, offsets string) string {
	return fmt.Sprintf(`%q:{"dtype":%q,"shape":[%s],"data_offsets":[%s]}`, name, elementType, shape, offsets)
}

func holding(entries ...string) string { return framed("{"+strings.Join(entries, ",")+"}", "abcdefgh") }

func saved(t *testing.T, contents string) string {
	path := filepath.Join(t.TempDir(), "in.safetensors")
	require.NoError(t, os.WriteFile(path, []byte(contents), 0o600))
	return path
}

func opened(t *testing.T, path string) *File {
	f, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	return f
}

func read(t *testing.T, f *File, name string) Tensor {
	section, err := f.Section(name)
	require.NoError(t, err)
	data, err := io.ReadAll(section)
	require.NoError(t, err)
	info, _ := f.Lookup(name)
	return Tensor{name, info.DType, info.Shape, data}
}

var (
	plainEntry = described("x", "I16", "2,2", "0,8")

	goodFiles = map[string]string{
		"plain":                       holding(plainEntry),
		"metadata":                    holding(`"__metadata__":{"format":"pt"}`, plainEntry),
		"null metadata":               holding(plainEntry, `"__metadata__":null`),
		"padding":                     framed(" {"+plainEntry+"}  \n\x00\x00", "abcdefgh"),
		"a length that starts pickle": framed(fmt.Sprintf("%-640s", "{"+plainEntry+"}"), "abcdefgh"),
		"an unknown dtype":            holding(plainEntry, described("y", "F4", "4", "8,10")) + "ij",
		"an empty tensor":             holding(plainEntry, described("y", "F32", "0,3", "4,4")),
	}

	badFiles = []struct{ contents, cause string }{
		{"", "is empty"},
		{"PK\x03\x04\x00\x00\x08\x08\x00\x00", "zip archive"},
		{"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9", "pickle"},
		{"\x93NUMPY\x01\x00v\x00{'descr'", ".npy"},
		{"GGUF\x03\x00\x00\x00\x7b\x00", "GGUF"},
		{"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03", "gzip"},
		{`{"hidden_size": 7168}`, "JSON text"},
		{"<!doctype html>", "HTML"},
		{"hello\n", "plain text"},
		{"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"},
		{strings.Repeat("\x00", 64), "starts with 00 00"},
		{"\x00\x00\x00\x00\x00\x00\x00\xff{}", "not with a length of 1 to 100000000"},
		{framed(`{"x":`, ""), "not a JSON object"},
		{framed(`{}{}`, ""), "not a JSON object"},
		{holding(`"x":3`), "its entry cannot hold the JSON number"},
		{holding(`"x":{"dtype":"U8"}`), "needs a dtype, a shape and two data_offsets"},
		{holding(plainEntry, plainEntry), "listed twice"},
		{holding(plainEntry, described("y", "U8", "2", "6,8")), `"x" and "y" overlap`},
		{holding(described("x", "U8", "8", "4,12")), "ends at byte 12 but the data has only 8"},
		{holding(described("x", "U8", "4", "8,4")), "negative or reversed"},
		{holding(described("x", "U8", "4", "-4,0")), "negative or reversed"},
		{holding(described("x", "F32", "3", "0,8")), "takes 12 bytes, but its data_offsets span 8"},
		{holding(described("x", "U8", "-2,-4", "0,8")), "negative dimension"},
		{holding(described("x", "U8", "4294967296,4294967296", "0,0")), "overflows"},
		{holding(described("x", "U8", "0,4294967296,4294967296", "0,0")), "overflows"},
		{holding(described("x", "U8", "18446744073709551616", "0,0")), "shape cannot hold"},
	}
)

func TestFilesAsPeopleSaveThemAreRead(t *testing.T) {
	for name, contents := range goodFiles {
		x := read(t, opened(t, saved(t, contents)), "x")
		assert.Equal(t, Tensor{"x", "I16", []int{2, 2}, []byte("abcdefgh")}, x, name)
	}
}

func TestABadFileIsRefusedWithItsCause(t *testing.T) {
	for _, bad := range badFiles {
		path := saved(t, bad.contents)
		_, err := Open(path)
		assert.ErrorContains(t, err, bad.cause)
		assert.ErrorContains(t, err, path)
	}

	dir := t.TempDir()
	_, err := Open(dir)
	assert.ErrorContains(t, err, "is a directory")
	pipe := filepath.Join(dir, "fifo")
	_, err = Open(pipe)
	assert.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, syscall.Mkfifo(pipe, 0o600))
	_, err = Open(pipe)
	assert.ErrorContains(t, err, "is a pipe")
}

func TestEveryPrefixOfAFileIsCalledTruncated(t *testing.T) {
	for name, contents := range goodFiles {
		for size := 1; size < len(contents); size++ {
			_, err := readHeader(strings.NewReader(contents[:size]), int64(size))
			require.ErrorContains(t, err, "truncated", "%s, cut to %d bytes", name, size)
		}
	}
}

func TestUnreadableTensorsFailAlone(t *testing.T) {
	f := opened(t, saved(t, goodFiles["an unknown dtype"]))
	assert.Equal(t, []Info{{"x", "I16", []int{2, 2}, 8}, {"y", "F4", []int{4}, 2}}, f.Tensors())
	_, err := f.Section("y")
	assert.ErrorContains(t, err, `unsupported dtype "F4"`)
	_, err = f.Section("z")
	assert.ErrorContains(t, err, `has no tensor "z"; it has [x, y]`)
}

func TestARangeOfAHugeTensorIsReadAlone(t *testing.T) {
	const size = 1 << 36
	contents := holding(described("x", "U8", fmt.Sprint(size), fmt.Sprint("0,", size)))
	path := saved(t, contents)
	require.NoError(t, os.Truncate(path, int64(len(contents))-8+size)) // a sparse file
	section, err := opened(t, path).Section("x")
	require.NoError(t, err)
	part := make([]byte, 4)
	_, err = section.ReadAt(part, 6)
	require.NoError(t, err)
	assert.Equal(t, "gh\x00\x00", string(part))
	_, err = section.ReadAt(part, size-2)
	assert.ErrorIs(t, err, io.EOF)
}

func FuzzAcceptedHeadersDescribeReadableTensors(f *testing.F) {
	for _, contents := range goodFiles {
		f.Add([]byte(contents))
	}
	for _, bad := range badFiles {
		f.Add([]byte(bad.contents))
	}
	f.Fuzz(func(t *testing.T, contents []byte) {
		entries, err := readHeader(bytes.NewReader(contents), int64(len(contents)))
		if err != nil {
			return
		}
		file, total := &File{entries: entries}, 0
		for _, info := range file.Tensors() {
			size := elementBytes[info.DType]
			if size == 0 {
				continue
			}
			for _, n := range info.Shape {
				size *= n
			}
			require.Len(t, read(t, file, info.Name).Data, size)
			total += size
		}
		require.Less(t, total, len(contents))
	})
}
