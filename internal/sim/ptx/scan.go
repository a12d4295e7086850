package ptx

import (
	"fmt"
	"strconv"
	"strings"
)

type token struct {
	text string
	line int
}

// scan splits PTX into words and punctuation marks. An opcode with its modifiers is one word.
func scan(text string) []token {
	var tokens []token
	for line := 1; text != ""; {
		n, keep := 1, true
		switch c := text[0]; {
		case c <= ' ':
			keep = false
		case strings.HasPrefix(text, "//"):
			n, keep = through(text, 2, "\n"), false
		case strings.HasPrefix(text, "/*"):
			n, keep = through(text, 2, "*/"), false
		case c == '"':
			n = through(text, 1, `"`)
		case isWordByte(c):
			n = wordLength(text)
		}
		if keep {
			tokens = append(tokens, token{text[:n], line})
		}
		line += strings.Count(text[:n], "\n")
		text = text[n:]
	}
	return tokens
}

// through returns the length of text up to and including the first closer at or after from.
func through(text string, from int, closer string) int {
	if i := strings.Index(text[from:], closer); i >= 0 {
		return from + i + len(closer)
	}
	return len(text)
}

func wordLength(text string) int {
	n := 0
	for n < len(text) {
		switch {
		case isWordByte(text[n]):
			n++
		case strings.HasPrefix(text[n:], "::"):
			n += 2
		default:
			return n
		}
	}
	return n
}

func isWordByte(c byte) bool {
	return c|0x20 >= 'a' && c|0x20 <= 'z' || isDigit(c) || c == '_' || c == '$' || c == '%' || c == '.'
}

func isDigit(c byte) bool { return c >= '0' && c <= '9' }

// literal returns the bits of an integer, or of a float written as 0f or 0d and hexadecimal digits.
func literal(text string) (uint64, bool) {
	base := 0
	if len(text) > 2 && text[0] == '0' && strings.ContainsRune("fFdD", rune(text[1])) {
		text, base = text[2:], 16
	}
	value, err := strconv.ParseUint(strings.TrimSuffix(text, "U"), base, 64)
	return value, err == nil
}

// A cursor walks over tokens. After the first error it reports the end of the text.
type cursor struct {
	tokens []token
	line   int
	err    error
}

func (c *cursor) failf(format string, args ...any) {
	if c.err == nil {
		c.err = fmt.Errorf("ptx: line %d: %s", c.line, fmt.Sprintf(format, args...))
	}
	c.tokens = nil
}

func (c *cursor) more() bool { return len(c.tokens) > 0 }

func (c *cursor) peek() string {
	if !c.more() {
		return ""
	}
	return c.tokens[0].text
}

func (c *cursor) next() string {
	if !c.more() {
		c.failf("the text ends too early")
		return ""
	}
	t := c.tokens[0]
	c.tokens, c.line = c.tokens[1:], t.line
	return t.text
}

func (c *cursor) accept(text string) bool {
	if c.peek() != text {
		return false
	}
	c.next()
	return true
}

func (c *cursor) expect(text string) {
	if got := c.next(); got != text {
		c.failf("found %q where %q belongs", got, text)
	}
}

func (c *cursor) number() uint64 {
	negative := c.accept("-")
	text := c.next()
	value, ok := literal(text)
	if !ok {
		c.failf("found %q where a number belongs", text)
	}
	if negative {
		return -value
	}
	return value
}

// count reads a size, an alignment or a number of registers.
func (c *cursor) count() int {
	const most = 1 << 20
	n := c.number()
	if n < 1 || n > most {
		c.failf("the count %d is outside 1..%d", int64(n), most)
		return 1
	}
	return int(n)
}
