//go:build cudasim

package main

import (
	"log"
	"testing"

	"github.com/epmesh/epmesh/internal/sim"
)

func TestMain(m *testing.M) {
	if err := sim.Install(); err != nil {
		log.Fatal(err)
	}
	m.Run()
}
