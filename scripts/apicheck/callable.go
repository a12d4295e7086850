package main

import (
	"go/types"
	"iter"
	"slices"
	"strings"
)

// isInternal includes the CUDA launcher, whose only ways in take an internal type.
func isInternal(path string) bool {
	return slices.Contains(strings.Split(path, "/"), "internal") || strings.HasSuffix(path, "/kernels/cuda/launcher")
}

// isCallable says whether another module has a use for f. It has none if f takes an internal type, or if all that
// f returns, an error aside, is internal.
func isCallable(f *types.Func) bool {
	if anyNeedsInternal(f.Signature().Params().Variables()) {
		return false
	}
	internal, public := 0, 0
	for result := range f.Signature().Results().Variables() {
		switch {
		case needsInternal(result.Type()):
			internal++
		case !types.Identical(result.Type(), types.Universe.Lookup("error").Type()):
			public++
		}
	}
	return internal == 0 || public > 0
}

// needsInternal says whether spelling t takes the name of an internal package. A public name for an internal type,
// be it a definition or an alias, does not.
func needsInternal(t types.Type) bool {
	switch t := t.(type) {
	case interface {
		Obj() *types.TypeName
		TypeArgs() *types.TypeList
	}: // a defined type or an alias
		owner := t.Obj().Pkg()
		return owner != nil && isInternal(owner.Path()) || slices.ContainsFunc(slices.Collect(t.TypeArgs().Types()), needsInternal)
	case *types.Map:
		return needsInternal(t.Key()) || needsInternal(t.Elem())
	case interface{ Elem() types.Type }: // a pointer, slice, array or channel
		return needsInternal(t.Elem())
	case *types.Signature:
		return anyNeedsInternal(t.Params().Variables()) || anyNeedsInternal(t.Results().Variables())
	}
	return false
}

func anyNeedsInternal(variables iter.Seq[*types.Var]) bool {
	for v := range variables {
		if needsInternal(v.Type()) {
			return true
		}
	}
	return false
}
