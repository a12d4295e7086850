// Package textfile reads the text files that epbench is given, however an editor or a shell saved them.
package textfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxBytes = 2 << 30

// Binary is the error for a file that is not text. Its value says what the file is instead.
type Binary string

// The binary files that are known by their first bytes.
const (
	Gzip        Binary = "compressed with gzip"
	Zip         Binary = "a zip archive, as torch.save and numpy.savez write"
	Pickle      Binary = "a Python pickle"
	NumPy       Binary = "a NumPy array"
	Safetensors Binary = "a safetensors file"
	Unknown     Binary = ""
)

func (b Binary) Error() string {
	switch b {
	case Gzip:
		return "the file is " + string(b) + ": unpack it first"
	case Unknown:
		return "the file is not text in UTF-8 or UTF-16"
	}
	return "the file is not text but " + string(b)
}

// Read returns a file of UTF-8 or UTF-16 as UTF-8, with LF line endings and no byte-order marks. The text is
// never blank. The start of the file is checked first, so that a checkpoint given by mistake is not read whole.
// Errors leave it to the caller to name the path.
func Read(path string) ([]byte, error) {
	text, err := read(path, maxBytes)
	if withPath, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, withPath.Err
	}
	return text, err
}

func read(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	raw := bufio.NewReader(file)
	head, _ := raw.Peek(9) // an error comes again when reading
	if kind := recognize(head); kind != Unknown {
		return nil, kind
	}
	encoding := unicode.UTF8
	switch {
	case len(head) >= 4 && head[0] != 0 && head[1] == 0 && head[3] == 0:
		encoding = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case len(head) >= 4 && head[0] == 0 && head[1] != 0 && head[2] == 0:
		encoding = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	decoded := bufio.NewReader(transform.NewReader(raw, unicode.BOMOverride(encoding.NewDecoder())))
	if head, _ = decoded.Peek(32); bytes.IndexByte(head, 0) >= 0 {
		return nil, Unknown
	}

	tooLarge := fmt.Errorf("the file is larger than the limit of %s: use a part of it", humanize.IBytes(uint64(limit)))
	var text bytes.Buffer
	if info, err := file.Stat(); err == nil { // A pipe has no size, so the limit holds for reading too.
		if info.Size() > limit {
			return nil, tooLarge
		}
		text.Grow(int(info.Size()) + bytes.MinRead)
	}
	if size, err := text.ReadFrom(io.LimitReader(decoded, limit+1)); err != nil {
		return nil, err
	} else if size > limit {
		return nil, tooLarge
	}
	return normalize(text.Bytes())
}

func recognize(head []byte) Binary {
	starts := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case len(head) == 9 && string(head[4:]) == "\x00\x00\x00\x00{": // the length of a JSON header
		return Safetensors
	case starts("\x1f\x8b"):
		return Gzip
	case starts("PK\x03\x04"):
		return Zip
	case starts("\x93NUMPY"):
		return NumPy
	case starts("\x80"): // Protocol 2 and later start with their number.
		return Pickle
	}
	return Unknown
}

func normalize(text []byte) ([]byte, error) {
	// Marks within the text come from joining files.
	for _, change := range [][2]string{{"\ufeff", ""}, {"\r\n", "\n"}, {"\r", "\n"}} {
		if bytes.Contains(text, []byte(change[0])) {
			text = bytes.ReplaceAll(text, []byte(change[0]), []byte(change[1]))
		}
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, errors.New("the file is empty")
	}
	return text, nil
}
