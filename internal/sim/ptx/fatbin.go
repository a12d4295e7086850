package ptx

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// FatbinHeaderBytes is how much of an image [FatbinSize] reads.
const FatbinHeaderBytes = 16

const (
	fatbinMagic      = 0xba55ed50
	entryHeaderBytes = 48
	entryKindPTX     = 1
	entryCompressed  = 0x2000 | 0x8000 // LZ4 or Zstandard
)

var le = binary.LittleEndian

// IsFatbin reports whether image starts with a fatbin's four magic bytes.
func IsFatbin(image []byte) bool { return len(image) >= 4 && le.Uint32(image) == fatbinMagic }

// FatbinSize returns the length of the fatbin that starts with header.
func FatbinSize(header [FatbinHeaderBytes]byte) uint64 {
	return uint64(le.Uint16(header[6:])) + le.Uint64(header[8:])
}

// Extract returns the PTX texts of an uncompressed fatbin by architecture: 90 for compute_90.
func Extract(fatbin []byte) (map[int]string, error) {
	if !IsFatbin(fatbin) || len(fatbin) < FatbinHeaderBytes {
		return nil, errors.New("ptx: the image is not a fatbin")
	}
	start, end := uint64(le.Uint16(fatbin[6:])), FatbinSize([FatbinHeaderBytes]byte(fatbin))
	if end < start || end > uint64(len(fatbin)) {
		return nil, fmt.Errorf("ptx: the fatbin has %d bytes but its header says %d", len(fatbin), end)
	}
	truncated := errors.New("ptx: an entry runs past the end of the fatbin")
	texts := map[int]string{}
	for rest := fatbin[start:end]; len(rest) > 0; {
		if len(rest) < entryHeaderBytes {
			return nil, truncated
		}
		header, size := uint64(le.Uint32(rest[4:])), le.Uint64(rest[8:])
		if header < entryHeaderBytes || header > uint64(len(rest)) || size > uint64(len(rest))-header {
			return nil, truncated
		}
		if le.Uint16(rest) == entryKindPTX {
			if le.Uint64(rest[40:])&entryCompressed != 0 {
				return nil, errors.New("ptx: the fatbin is compressed: build it with --no-compress")
			}
			texts[int(le.Uint32(rest[28:]))] = string(bytes.TrimRight(rest[header:header+size], "\x00"))
		}
		rest = rest[header+size:]
	}
	return texts, nil
}

// ErrNoText is wrapped by [Select] when a fatbin has no PTX that the device could run.
var ErrNoText = errors.New("ptx: the fatbin has no PTX for this device")

// Select returns the newest PTX in fatbin that a device of the given architecture can run.
func Select(fatbin []byte, arch int) (string, error) {
	texts, err := Extract(fatbin)
	if err != nil {
		return "", err
	}
	held := slices.Sorted(maps.Keys(texts))
	for _, candidate := range slices.Backward(held) {
		if candidate <= arch {
			return texts[candidate], nil
		}
	}
	return "", fmt.Errorf("%w: it is sm_%d and the fatbin holds %v", ErrNoText, arch, held)
}
