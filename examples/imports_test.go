package examples

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// People copy the examples into modules of their own, where an internal package cannot be imported.
func TestExamplesImportNothingInternal(t *testing.T) {
	const simulator = "github.com/epmesh/epmesh/internal/sim"
	files := 0
	require.NoError(t, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		require.NoError(t, err)
		files++
		for _, spec := range file.Imports {
			imported := strings.Trim(spec.Path.Value, "\"`")
			if imported != simulator || !strings.HasSuffix(path, "_test.go") {
				assert.NotContains(t, strings.Split(imported, "/"), "internal", "%s imports %s", path, imported)
			}
		}
		return nil
	}))
	assert.Greater(t, files, 1, "it found only itself")
}
