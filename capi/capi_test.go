package main

import (
	"context"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var strict = []string{"-Wall", "-Wextra", "-Werror"}

// run returns what a command prints, and requires that it succeeds.
func run(t *testing.T, dir, name string, arguments ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute) // a first build may be slow
	defer cancel()
	command := exec.CommandContext(ctx, name, arguments...)
	command.Dir, command.WaitDelay = dir, time.Second
	output, err := command.CombinedOutput()
	require.NoError(t, err, "%s %v:\n%s", name, arguments, output)
	return string(output)
}

// sources lists files, and reads them so that the test cache knows of them.
func sources(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	require.NoError(t, err)
	for _, path := range paths {
		require.FileExists(t, path)
	}
	return paths
}

// functions returns the name and the parameters of each that the header declares.
func functions(t *testing.T) map[string]string {
	header, err := os.ReadFile("include/epmesh.h")
	require.NoError(t, err)
	declared := map[string]string{}
	for _, match := range regexp.MustCompile(`(?m)^\w[\w ]* \*?(epmesh_\w+)\(([^;]*)\);`).FindAllStringSubmatch(string(header), -1) {
		declared[match[1]] = match[2]
	}
	return declared
}

func TestTheHeaderCompilesAsCAndCPlusPlusWithoutPadding(t *testing.T) {
	program := filepath.Join(t.TempDir(), "use.c")
	text := "#include <epmesh.h>\nint main(void) { epmesh_batch b = EPMESH_INIT(epmesh_batch); return b.size != sizeof b; }\n"
	require.NoError(t, os.WriteFile(program, []byte(text), 0o600))
	flags := slices.Concat(strict, []string{"-pedantic", "-Wpadded", "-fsyntax-only", "-Iinclude"})
	run(t, ".", "cc", append(flags, "-std=c99", program)...)
	if _, err := exec.LookPath("c++"); err != nil {
		t.Skip("there is no C++ compiler")
	}
	run(t, ".", "c++", append(flags, "-std=c++11", "-xc++", program)...)
}

func TestCPrograms(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	run(t, ".", sources(t, "../scripts/libepmesh")[0], dir, "sim")
	require.NoError(t, os.Symlink("libepmesh.so", filepath.Join(dir, "libepmesh.so.1")))
	program := filepath.Join(dir, "cases")
	sources(t, "testdata/*.h")
	run(t, ".", "cc", slices.Concat(strict, sources(t, "testdata/*.c"),
		[]string{"-Iinclude", "-o", program, "-pthread", "-L" + dir, "-Wl,-rpath," + dir, "-lepmesh"})...)

	cases := strings.Fields(run(t, dir, program))
	require.NotEmpty(t, cases)
	for _, name := range cases {
		t.Run(name, func(t *testing.T) { assert.Empty(t, run(t, t.TempDir(), "timeout", "120", program, name)) })
	}
}

func TestTheInstalledLibrary(t *testing.T) {
	t.Parallel()
	prefix := t.TempDir()
	sources(t, "../Makefile")
	sources(t, "*.map")
	run(t, "..", "make", "install", "PREFIX="+prefix)
	library := filepath.Join(prefix, "lib", "libepmesh.so")
	build := func(t *testing.T, files ...string) string {
		program := filepath.Join(t.TempDir(), "program")
		run(t, ".", "env", "PKG_CONFIG_PATH="+prefix+"/lib/pkgconfig", "sh", "-c",
			fmt.Sprintf("cc %s $(pkg-config --cflags --libs epmesh) -lm -o %s", strings.Join(slices.Concat(strict, files), " "), program))
		return program
	}

	t.Run("exports the header and nothing else", func(t *testing.T) {
		file, err := elf.Open(library)
		require.NoError(t, err)
		defer file.Close()
		symbols, err := file.DynamicSymbols()
		require.NoError(t, err)
		missing := functions(t)
		for _, symbol := range symbols {
			assert.NotContains(t, symbol.Name, "nvml")
			if symbol.Section != elf.SHN_UNDEF && elf.ST_BIND(symbol.Info) != elf.STB_LOCAL {
				assert.Contains(t, missing, symbol.Name)
				delete(missing, symbol.Name)
			}
		}
		assert.Empty(t, missing)
		soname, err := file.DynString(elf.DT_SONAME)
		require.NoError(t, err)
		assert.Equal(t, []string{"libepmesh.so.1"}, soname)
	})

	t.Run("runs the example", func(t *testing.T) {
		assert.Contains(t, run(t, ".", build(t, sources(t, "../examples/c/*.c")...)), "3 of 3 ranks got the right result")
	})

	t.Run("refuses every call whose arguments are all 0", func(t *testing.T) {
		text := "#include <epmesh.h>\n#include <stdio.h>\nint main(void) {\n"
		for name, parameters := range functions(t) {
			if slices.Contains([]string{"epmesh_close", "epmesh_free", "epmesh_last_error", "epmesh_version"}, name) {
				continue
			}
			commas := strings.Count(regexp.MustCompile(`\([^)]*\)`).ReplaceAllString(parameters, ""), ",")
			text += fmt.Sprintf("{ int s = %s(0%s); if (s != EPMESH_BAD_INPUT && s != EPMESH_BAD_HANDLE) printf(\"%[1]s: %%d\\n\", s); }\n",
				name, strings.Repeat(", 0", commas))
		}
		program := filepath.Join(t.TempDir(), "zeros.c")
		require.NoError(t, os.WriteFile(program, []byte(text+"}\n"), 0o600))
		assert.Empty(t, run(t, ".", build(t, program)))
	})

	t.Run("leaves its host's signals alone and watches its sockets, also if UCX came first", func(t *testing.T) {
		host := filepath.Join(t.TempDir(), "host")
		run(t, ".", "cc", slices.Concat(strict, sources(t, "testdata/host/*.c"), []string{"-Iinclude", "-o", host, "-ldl"})...)
		assert.NotContains(t, run(t, ".", host, library), "sockets")
		ucx := filepath.Join(strings.TrimSpace(run(t, ".", "pkg-config", "--variable=libdir", "ucx")), "libucp.so.0")
		assert.NotContains(t, run(t, ".", host, library, ucx), "sockets")
	})
}
