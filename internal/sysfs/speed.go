package sysfs

import "strconv"

// InterfaceGbps returns the speed of a network interface's link, or 0 if it tells none, as many virtual ones do.
func (s Tree) InterfaceGbps(name string) float64 {
	megabits, _ := strconv.Atoi(s.text(s.resolve("class/net/"+name), "speed"))
	return float64(max(megabits, 0)) / 1000
}
