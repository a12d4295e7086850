package workload

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	expertColumns = []string{"expert_id", "expert", "expert_idx", "expert_index"}
	countColumns  = []string{"count", "counts", "token_count", "num_tokens", "tokens", "load"}
)

// columns is what a header says of a table: a row is one expert's count, or has a count for each expert.
type columns struct {
	layer, expert, count int         // -1 if there is none
	experts              map[int]int // by column
	width                int
	stray                string // in a table with a column for each expert, the name of one that is not
}

func parseHeader(cells []string) (c columns, ok bool) {
	names := make([]string, len(cells))
	for i, cell := range cells {
		names[i] = strings.Join(strings.FieldsFunc(strings.ToLower(cell), func(r rune) bool { return strings.ContainsRune(" _-#", r) }), "_")
	}
	find := func(known []string) int {
		for _, name := range known {
			if i := slices.IndexFunc(names, func(n string) bool { return n == name || n == strings.ReplaceAll(name, "_", "") }); i >= 0 {
				return i
			}
		}
		return -1
	}
	for len(names) > 1 && names[len(names)-1] == "" { // a separator may end each line
		names = names[:len(names)-1]
	}
	c = columns{layer: find(layerKeys), expert: find(expertColumns), count: find(countColumns), width: len(names)}
	if c.expert >= 0 {
		return c, c.count >= 0
	}
	c.experts = map[int]int{}
	for i, name := range names {
		if expert, ok := numberIn(expertLabels, wholeNumber(name)); ok {
			c.experts[i] = expert
		} else if i != c.layer && (i > 0 || name != "") && c.stray == "" {
			c.stray = fmt.Sprintf("column %d, %q,", i+1, cells[i])
		}
	}
	if c.layer < 0 && names[0] == "" && c.stray == "" && len(c.experts) > 1 && c.experts[1] == 0 && c.experts[len(names)-1] == len(names)-2 {
		c.layer = 0 // pandas leaves its index unnamed
	}
	return c, c.layer >= 0 && len(c.experts) > 0
}

// addCSV reads a table from its header on, with whichever separator makes a header of some line.
func (r *recording) addCSV(text []byte) error {
	for _, separator := range ",;\t|" {
		reader := csv.NewReader(bytes.NewReader(text))
		reader.Comma, reader.FieldsPerRecord, reader.LazyQuotes, reader.TrimLeadingSpace = separator, -1, true, separator != '\t'
		var header *columns
		var names []string
		for {
			cells, err := reader.Read()
			if errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				return err
			}
			for i := range cells {
				cells[i] = strings.TrimSpace(cells[i])
			}
			if header == nil || cells[0] != "" && !isNumber(cells[0]) || slices.Equal(cells, names) { // Joined files have a header each.
				if c, ok := parseHeader(cells); ok {
					header, names = &c, cells
					continue
				}
			}
			if header == nil || strings.Join(cells, "") == "" || strings.HasPrefix(cells[0], "#") {
				continue
			}
			if err := header.addRow(r.set(""), cells); err != nil {
				line, _ := reader.FieldPos(0)
				return fmt.Errorf("line %d: %w", line, err)
			}
		}
		if header != nil && len(r.sets) == 0 {
			return errors.New("the table has a header but no rows")
		} else if header != nil {
			return nil
		}
	}
	first, _, _ := bytes.Cut(bytes.TrimSpace(text), []byte("\n"))
	return fmt.Errorf("it starts with %s, and is neither JSON nor a table with a header such as layer_id,expert_id,count", show(string(first)))
}

func isNumber(cell string) bool {
	_, err := strconv.ParseFloat(cell, 64)
	return err == nil
}

func (c *columns) addRow(set *countSet, cells []string) error {
	if c.stray != "" {
		return fmt.Errorf("the header's %s is neither the layer nor an expert's number: remove it", c.stray)
	}
	if len(cells) > c.width && strings.Join(cells[c.width:], "") != "" {
		return fmt.Errorf("it has %d cells but the header has %d: write numbers without separators", len(cells), c.width)
	}
	cells = append(cells, make([]string, max(c.width-len(cells), 0))...)
	layer := NoLayer
	if c.layer >= 0 && cells[c.layer] != "UNKNOWN" && cells[c.layer] != "None" { // SGLang's, for a model that does not tell it
		var ok bool
		if layer, ok = layerLabel(wholeNumber(cells[c.layer])); !ok {
			return fmt.Errorf("layer %q is not a whole number in 0..%d", cells[c.layer], maxLayers-1)
		}
	}
	experts := c.experts
	if c.expert >= 0 {
		expert, ok := numberIn(expertLabels, wholeNumber(cells[c.expert]))
		if !ok {
			return fmt.Errorf("expert %q is not a whole number", cells[c.expert])
		}
		experts = map[int]int{c.count: expert}
	}
	for _, column := range sortedKeys(experts) {
		count, err := strconv.ParseFloat(cells[column], 64)
		if err != nil || groupedDigits.MatchString(cells[column]) {
			return fmt.Errorf("count %q is not a plain number: write it as 1234, without separators", cells[column])
		}
		if err := set.add(layer, experts[column], count); err != nil {
			return err
		}
	}
	return nil
}

// groupedDigits matches 1.234, which is a thousand times as much where a point separates thousands.
var groupedDigits = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)

// wholeNumber drops the ".0" that a column of floats gives to whole numbers.
func wholeNumber(cell string) string {
	if whole, fraction, _ := strings.Cut(cell, "."); strings.Trim(fraction, "0") == "" && len(fraction) != 3 {
		return whole
	}
	return cell
}
