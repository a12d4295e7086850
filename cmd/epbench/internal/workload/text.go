package workload

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"strconv"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// readJSONText returns a file as UTF-8 with LF line endings. It looks at the start first, so
// that a checkpoint given by mistake is not read whole.
func readJSONText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the path
	}
	defer file.Close()
	raw := bufio.NewReader(file)
	head, _ := raw.Peek(4) // an error comes again when reading
	encoding := unicode.UTF8
	switch {
	case bytes.HasPrefix(head, []byte("\x1f\x8b")):
		return nil, errors.New("the file is compressed with gzip: unpack it first")
	case len(head) == 4 && head[0] != 0 && head[1] == 0 && head[3] == 0:
		encoding = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case len(head) == 4 && head[0] == 0 && head[1] != 0 && head[2] == 0:
		encoding = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	decoded := bufio.NewReader(transform.NewReader(raw, unicode.BOMOverride(encoding.NewDecoder())))
	if head, _ = decoded.Peek(32); bytes.IndexByte(head, 0) >= 0 {
		return nil, errors.New("the file is not text in UTF-8 or UTF-16: it must hold JSON")
	}
	text, err := io.ReadAll(decoded)
	if err != nil {
		return nil, err
	}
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

var errTrailingComma = errors.New("remove the comma before the closing bracket")

var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|-?Infinity`)

// decode parses one JSON value that starts on the given line, keeping numbers as json.Number.
// The NaN and Infinity that Python writes become strings, which messages can quote.
func decode(text []byte, line int) (any, error) {
	if bytes.Contains(text, []byte("NaN")) || bytes.Contains(text, []byte("Infinity")) {
		text = stringOrNonFinite.ReplaceAllFunc(text, func(match []byte) []byte {
			if match[0] == '"' {
				return match
			}
			return strconv.AppendQuote(nil, string(match))
		})
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	var value any
	err := decoder.Decode(&value)
	if err == nil && len(bytes.TrimSpace(text[decoder.InputOffset():])) == 0 {
		return value, nil
	}
	// Unlike the decoder, Unmarshal gives the position of every kind of fault.
	err = json.Unmarshal(text, new(json.RawMessage))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		at := max(syntax.Offset-1, 0)
		before := text[:at]
		if bytes.IndexAny(text[at:], "]}") == 0 && bytes.HasSuffix(bytes.TrimSpace(before), []byte(",")) {
			before, err = before[:bytes.LastIndexByte(before, ',')], errTrailingComma
		}
		line += bytes.Count(before, []byte("\n"))
	}
	if err == nil {
		return value, nil
	}
	return nil, fmt.Errorf("line %d is not valid JSON: %w", line, err)
}

// number returns a decoded value if it is a finite number.
func number(value any) (float64, bool) {
	text, ok := value.(json.Number)
	f, err := strconv.ParseFloat(string(text), 64)
	return f, ok && err == nil
}

// integer returns a decoded value if it is a whole number from low to high, such as 8 or 8.0.
func integer(value any, low, high int) (int, bool) {
	f, ok := number(value)
	if !ok || f != math.Trunc(f) || f < float64(low) || f > float64(high) {
		return 0, false
	}
	return int(f), true
}

// show quotes a decoded value in a message.
func show(value any) string {
	const most = 40
	text, _ := json.Marshal(value) // what was decoded can be encoded
	if runes := []rune(string(text)); len(runes) > most {
		return string(runes[:most]) + "..."
	}
	return string(text)
}
