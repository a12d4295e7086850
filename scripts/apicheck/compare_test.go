package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var released = map[string]string{
	"go.mod": "module m\ngo 1.26\n",
	"internal/core/core.go": `package core
type Setup struct{}
type Engine struct{}
type Mesh struct{ rank int }
type Shape struct{ Rows int }
func Helper() {}`,
	"api/api.go": `package api
import "m/internal/core"
const Limit = 8
type Mesh core.Mesh
type Layout core.Shape
type Options = core.Engine
type Config struct{ Ranks int }
type Store interface{ Get() }
type Device interface{ NewEngine(core.Setup) }
func Open(ranks int) {}
func Tune(Options) {}
func Both() (*core.Engine, int) { return nil, 0 }
func (*Mesh) Close() error { return nil }
func (*Mesh) NewCopier(size int) (*core.Setup, error) { return nil, nil }`,
	"cpu/cpu.go": `package cpu
import "m/internal/core"
type Device struct{}
func (Device) NewEngine(core.Setup) {}`,
	"half/half.go": `package half
import "m/internal/core"
func Send(map[int][]func(*core.Setup)) {}`,
	"tool/main.go": "package main\nfunc Flag() {}\nfunc main() {}",
}

// edited loads the released module after the replacements, which apply to the names of files too.
func edited(t *testing.T, replacements ...string) (api, error) {
	dir, edit, changed := t.TempDir(), strings.NewReplacer(replacements...).Replace, false
	for name, text := range released {
		changed = changed || edit(name) != name || edit(text) != text
		path := filepath.Join(dir, edit(name))
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(edit(text)), 0o600))
	}
	require.Equal(t, len(replacements) > 0, changed, "the replacements match nothing")
	return load(dir)
}

func TestOnlyChangesThatBreakAProgramAreReported(t *testing.T) {
	before, err := edited(t)
	require.NoError(t, err)
	for name, c := range map[string]struct {
		edit []string
		want string
	}{
		"function removed":      {[]string{"func Open", "func open"}, "m/api: Open: removed"},
		"function changed":      {[]string{"ranks int", "ranks uint"}, "m/api: Open: changed"},
		"function made useless": {[]string{"ranks int", "core.Setup"}, "m/api: Open: changed"},
		"field removed":         {[]string{"Ranks int", ""}, "Config.Ranks: removed"},
		"field changed":         {[]string{"Ranks int", "Ranks string"}, "Config.Ranks: changed"},
		"inherited field gone":  {[]string{"Rows int", ""}, "Layout.Rows: removed"},
		"method removed":        {[]string{") Close", ") close"}, "(*Mesh).Close: removed"},
		"method changed":        {[]string{"Close()", "Close(int)"}, "(*Mesh).Close: changed"},
		"constant changed":      {[]string{"= 8", "= 9"}, "Limit: value changed"},
		"package removed":       {[]string{"cpu/", "host/"}, "m/cpu: Device: removed"},
		"open interface grown":  {[]string{"Get()", "Get(); Put()"}, "Store.Put: added"},
		"takes a public alias":  {[]string{"func Tune", "func tune"}, "Tune: removed"},
		"returns a public type": {[]string{"func Both", "func both"}, "Both: removed"},
		"implementation lost":   {[]string{") NewEngine", ") Start"}, "m/cpu.Device no longer implements m/api.Device"},

		"additions":                  {edit: []string{"Ranks int", "Ranks, Rank int", "const", "func New() {}\nconst"}},
		"internal function removed":  {edit: []string{"Helper", "helper"}},
		"internal types renamed":     {edit: []string{"Setup", "Plan", "core.Mesh", "core.Net", "type Mesh struct", "type Net struct"}},
		"command changed":            {edit: []string{"Flag", "flag"}},
		"uncallable method changed":  {edit: []string{"size int", ""}},
		"uncallable package removed": {edit: []string{"half/", "internal/half/"}},
		"sealed interface grown":     {edit: []string{"NewEngine(core.Setup) }", "NewEngine(core.Setup); Kind() }", "func (Device)", "func (Device) Kind() {}\nfunc (Device)"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			after, err := edited(t, c.edit...)
			require.NoError(t, err)
			if changes := breakingChanges(before, after); c.want == "" {
				assert.Empty(t, changes)
			} else {
				assert.Contains(t, strings.Join(changes, "\n"), c.want)
			}
		})
	}
}

func TestAVersionThatDoesNotBuildIsAnError(t *testing.T) {
	_, err := edited(t, "rank int", "rank missing")
	assert.ErrorContains(t, err, "undefined: missing")
}
