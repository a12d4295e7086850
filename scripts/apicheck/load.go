package main

import (
	"errors"
	"go/types"
	"os"

	"golang.org/x/tools/go/packages"
)

// api holds, by path, the packages of a module that another module can import.
type api map[string]*types.Package

// load lists the packages first, so that commands and what only they use are not compiled.
func load(dir string) (api, error) {
	config := &packages.Config{Dir: dir, Mode: packages.NeedName, Env: append(os.Environ(), "GOWORK=off", "CGO_ENABLED=1")}
	all, err := packages.Load(config, "./...")
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, p := range all {
		if p.Name != "main" && !isInternal(p.PkgPath) {
			paths = append(paths, p.PkgPath)
		}
	}
	if len(paths) == 0 {
		return nil, errors.New("it has no package that could be imported")
	}

	config.Mode |= packages.NeedTypes | packages.NeedImports
	public, err := packages.Load(config, paths...)
	if err != nil {
		return nil, err
	}
	var errs []error
	for p := range packages.Postorder(public) {
		for _, err := range p.Errors {
			errs = append(errs, err)
		}
	}
	loaded := api{}
	for _, p := range public {
		loaded[p.PkgPath] = p.Types
	}
	return loaded, errors.Join(errs...)
}
