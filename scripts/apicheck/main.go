// Apicheck lists the changes between two versions of a module that would break a program written against the first.
//
//	apicheck OLD-DIR NEW-DIR
//
// Its exit status is 1 if there are any, and 2 if a version does not build.
package main

import (
	"fmt"
	"os"
)

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: apicheck OLD-DIR NEW-DIR")
		os.Exit(2)
	}
	var versions [2]api
	for i, dir := range os.Args[1:] {
		var err error
		if versions[i], err = load(dir); err != nil {
			fmt.Fprintf(os.Stderr, "apicheck: %s: %v\n", dir, err)
			os.Exit(2)
		}
	}
	changes := breakingChanges(versions[0], versions[1])
	for _, change := range changes {
		fmt.Println(change)
	}
	if len(changes) > 0 {
		fmt.Fprintln(os.Stderr, "apicheck: these changes break programs: keep what was exported, and add to it instead")
		os.Exit(1)
	}
	fmt.Printf("apicheck: %d packages, no incompatible change\n", len(versions[0]))
}
