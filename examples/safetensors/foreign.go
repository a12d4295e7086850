package safetensors

import (
	"bytes"
	"slices"
)

const (
	saveFromTorch = "load it in Python and save it with safetensors.torch.save_file"
	pickle        = "a Python pickle, as old versions of torch.save write; " + saveFromTorch
)

var signatures = []struct{ prefix, kind string }{
	{"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write; " + saveFromTorch},
	{"\x80\x02", pickle},
	{"\x80\x03", pickle},
	{"\x80\x04", pickle},
	{"\x80\x05", pickle},
	{"\x93NUMPY", "a NumPy .npy array; load it in Python and save it with safetensors.numpy.save_file"},
	{"GGUF", "a GGUF model; use the model's safetensors release"},
	{"\x89HDF\r\n", "an HDF5 file; convert it to safetensors"},
	{"\x1f\x8b", "compressed with gzip; decompress it first"},
	{"\x28\xb5\x2f\xfd", "compressed with zstd; decompress it first"},
	{"\xfd7zXZ\x00", "compressed with xz; decompress it first"},
	{"version https://git-lfs", "a Git LFS pointer; fetch the real file with git lfs pull"},
}

// foreignKind says what a file that starts with these bytes is and what to do with it, or nothing if it cannot tell.
func foreignKind(start []byte) string {
	// The zeros of a short length mean a safetensors file cut short, whatever its first bytes resemble.
	if len(start) < lengthBytes && (len(start) < 3 || slices.Contains(start, 0)) {
		return ""
	}
	for _, signature := range signatures {
		if bytes.HasPrefix(start, []byte(signature.prefix)) {
			return signature.kind
		}
	}
	if bytes.ContainsFunc(start, func(r rune) bool { return r < ' ' && r != '\t' && r != '\r' && r != '\n' }) {
		return ""
	}
	switch text := bytes.TrimLeft(start, jsonSpace); {
	case bytes.HasPrefix(text, []byte("{")), bytes.HasPrefix(text, []byte("[")):
		return "JSON text"
	case bytes.HasPrefix(text, []byte("<")):
		return "HTML or XML text, perhaps a web page saved in place of the download"
	}
	return "plain text"
}
