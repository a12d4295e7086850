package main

import (
	"fmt"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

// breakingChanges describes each change that another module can notice, in sorted order.
func breakingChanges(before, after api) []string {
	changes := lostImplementations(before, after)
	for path, old := range before {
		current := after[path]
		if current == nil {
			// A package may go if all that it had may.
			current = types.NewPackage(path, old.Name())
		}
		exempt := exemptionsOf(old)
		for _, change := range apidiff.Changes(old, current).Changes {
			if !change.Compatible && !exempt.cover(change.Message) {
				changes = append(changes, path+": "+change.Message)
			}
		}
	}
	slices.Sort(changes)
	return slices.Compact(changes)
}

// exemptions names what a package is free to change.
type exemptions struct {
	uncallable map[string]bool // functions, and methods as Type.Method
	sealed     map[string]bool // interfaces that only this module can implement, and which may therefore grow
}

func exemptionsOf(p *types.Package) exemptions {
	e := exemptions{map[string]bool{}, map[string]bool{}}
	for _, name := range p.Scope().Names() {
		object := p.Scope().Lookup(name)
		if f, ok := object.(*types.Func); ok {
			e.uncallable[name] = !isCallable(f)
		}
		named, ok := object.Type().(*types.Named)
		if !ok || named.Obj() != object {
			continue
		}
		methods := named.Methods()
		if contract, ok := named.Underlying().(*types.Interface); ok {
			methods = contract.Methods()
		}
		for method := range methods {
			if !isCallable(method) {
				e.uncallable[name+"."+method.Name()] = true
				e.sealed[name] = types.IsInterface(named)
			}
		}
	}
	return e
}

// cover takes one of apidiff's messages, such as "(*T).M: removed". One that it cannot read is not covered.
func (e exemptions) cover(message string) bool {
	subject, change, _ := strings.Cut(message, ": ")
	subject, _, _ = strings.Cut(subject, ", method set of ")
	subject = strings.NewReplacer("(*", "", ")", "").Replace(subject)
	owner, _, _ := strings.Cut(subject, ".")
	return e.uncallable[subject] || e.sealed[owner] && strings.HasPrefix(change, "added")
}

// lostImplementations finds the types that no longer fit an interface of another package. apidiff looks within one
// package only, and the methods that make a type fit may be exempt.
func lostImplementations(before, after api) (changes []string) {
	kept := keptTypes(before, after)
	for _, contract := range kept {
		if !types.IsInterface(contract.old) {
			continue
		}
		for _, t := range kept {
			lost := types.AssignableTo(t.old, contract.old) && !types.AssignableTo(t.current, contract.current)
			if lost {
				changes = append(changes, fmt.Sprintf("%v no longer implements %v", t.old, contract.old))
			}
		}
	}
	return changes
}

// keptType is a type in both versions.
type keptType struct{ old, current types.Type }

// keptTypes lists the exported types that both versions have, and the pointers to them.
func keptTypes(before, after api) (kept []keptType) {
	for path, p := range before {
		if after[path] == nil {
			continue
		}
		for _, name := range p.Scope().Names() {
			old, was := p.Scope().Lookup(name).(*types.TypeName)
			current, is := after[path].Scope().Lookup(name).(*types.TypeName)
			if was && is && old.Exported() {
				kept = append(kept, keptType{old.Type(), current.Type()},
					keptType{types.NewPointer(old.Type()), types.NewPointer(current.Type())})
			}
		}
	}
	return kept
}
