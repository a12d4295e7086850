package safetensors

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"unicode/utf8"

	"github.com/google/renameio/v2"
)

// Write saves tensors at path, whole or not at all. A new file's permissions follow the umask; a replaced file keeps
// its own.
func Write(path string, tensors []Tensor) error {
	if err := write(path, tensors); err != nil {
		return fmt.Errorf("safetensors: writing %s: %w", path, err)
	}
	return nil
}

func write(path string, tensors []Tensor) error {
	// The format allows no gaps, so putting wide types first is what keeps every tensor aligned.
	tensors = slices.Clone(tensors)
	slices.SortStableFunc(tensors, func(a, b Tensor) int { return elementBytes[b.DType] - elementBytes[a.DType] })
	header, err := encodeHeader(tensors)
	if err != nil {
		return err
	}
	// Renaming would replace a link, a device or a pipe instead of writing to it.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if stat, err := os.Stat(path); err == nil && !stat.Mode().IsRegular() {
		return fmt.Errorf("it is a directory, pipe or device (%v): name a regular file", stat.Mode())
	}
	pending, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)),
		renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer func() { _ = pending.Cleanup() }()
	if _, err := pending.Write(header); err != nil {
		return err
	}
	for _, t := range tensors {
		if _, err := pending.Write(t.Data); err != nil {
			return err
		}
	}
	return pending.CloseAtomicallyReplace()
}

// encodeHeader returns everything that precedes the data.
func encodeHeader(tensors []Tensor) ([]byte, error) {
	records := make(map[string]record, len(tensors))
	var offset int64
	for _, t := range tensors {
		if _, repeated := records[t.Name]; repeated || t.Name == metadataKey || !utf8.ValidString(t.Name) {
			return nil, fmt.Errorf("tensor name %q is repeated, reserved or not UTF-8", t.Name)
		}
		if elementBytes[t.DType] == 0 {
			return nil, fmt.Errorf("tensor %q has no known type", t.Name)
		}
		size, err := shapeBytes(t.Name, t.Shape, elementBytes[t.DType])
		if err != nil {
			return nil, err
		}
		if size != int64(len(t.Data)) {
			return nil, fmt.Errorf("tensor %q is %v %v, which takes %d bytes, but has %d", t.Name, t.DType, t.Shape, size, len(t.Data))
		}
		// A scalar's shape must be [] and not null.
		records[t.Name] = record{t.DType, append([]int{}, t.Shape...), []int64{offset, offset + size}}
		offset += size
	}
	text, err := json.Marshal(records)
	if err != nil {
		return nil, err
	}
	text = append(text, bytes.Repeat([]byte(" "), -len(text)&7)...)
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), nil
}
