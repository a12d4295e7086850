package workload

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
)

var errTrailingComma = errors.New("remove the comma before the closing bracket")

var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|-?Infinity`)

// quoteNonFinite turns the NaN and Infinity that Python writes into strings, which messages can quote.
func quoteNonFinite(text []byte) []byte {
	if !bytes.Contains(text, []byte("NaN")) && !bytes.Contains(text, []byte("Infinity")) {
		return text
	}
	return stringOrNonFinite.ReplaceAllFunc(text, func(match []byte) []byte {
		if match[0] == '"' {
			return match
		}
		return strconv.AppendQuote(nil, string(match))
	})
}

// decode parses one JSON value that starts on the given line, keeping numbers as json.Number.
func decode(text []byte, line int) (any, error) {
	text = quoteNonFinite(text)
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

// decodeEach calls see for each of the JSON values that follow one another in text, indented or not, with the line
// on which it starts. That line goes before see's error.
func decodeEach(text []byte, see func(value any, line int) error) error {
	text = quoteNonFinite(text)
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	for line, end, oneLine := 1, 0, false; ; {
		rest := bytes.TrimLeft(text[end:], " \t\n")
		if len(bytes.TrimSpace(rest)) == 0 {
			return nil
		}
		start := len(text) - len(rest)
		line += bytes.Count(text[end:start], []byte("\n"))
		var value any
		if err := decoder.Decode(&value); err != nil {
			if oneLine { // In JSON Lines, a row that was cut short is at fault, and not the next.
				rest, _, _ = bytes.Cut(rest, []byte("\n"))
			}
			_, located := decode(rest, line)
			return cmp.Or(located, err)
		}
		if err := see(value, line); err != nil {
			return fmt.Errorf("line %d: %w", line, err)
		}
		end = int(decoder.InputOffset())
		within := bytes.Count(text[start:end], []byte("\n"))
		line, oneLine = line+within, within == 0
	}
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
