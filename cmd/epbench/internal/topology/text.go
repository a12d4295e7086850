package topology

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

const legend = "NVn: n direct NVLinks. SWn: n NVLinks through NVSwitch. PCIe: no NVLink. *: no peer access reported.\n"

// String gives the GPUs, the matrix of their links and the NICs, as whole lines of text.
func (t *Topology) String() string {
	var out strings.Builder
	if t.NoGPU != "" {
		fmt.Fprintf(&out, "GPUs: none: %s\n", t.NoGPU)
	} else {
		fmt.Fprintf(&out, "GPUs: %d visible, driver %s\n", len(t.Visible()), cmp.Or(t.Driver, "unknown"))
	}
	if len(t.GPUs) > 0 {
		writeTable(&out, t.cards())
		out.WriteString("\n")
		writeTable(&out, t.matrix())
	}
	if len(t.GPUs) > 1 {
		out.WriteString("  " + legend)
	}
	for _, note := range t.Notes {
		fmt.Fprintf(&out, "  %s\n", note)
	}
	names := make([]string, len(t.NICs))
	for i, nic := range t.NICs {
		if names[i] = nic.Name; nic.RDMA {
			names[i] += " (RDMA)"
		}
	}
	fmt.Fprintf(&out, "NICs: %s\n", cmp.Or(strings.Join(names, ", "), "none found"))
	return out.String()
}

func (t *Topology) cards() [][]string {
	rows := [][]string{{"", "CUDA", "Name", "Memory", "PCI", "UUID"}}
	for _, gpu := range t.GPUs {
		memory := ""
		if gpu.MemoryBytes > 0 {
			memory = humanize.IBytes(gpu.MemoryBytes)
		}
		rows = append(rows, []string{gpu.label(), cmp.Or(number(gpu.CUDA), "hidden"), gpu.Name, memory, gpu.PCI, gpu.UUID})
	}
	return rows
}

func (t *Topology) matrix() [][]string {
	rows := [][]string{{""}}
	for _, gpu := range t.GPUs {
		rows[0] = append(rows[0], gpu.label())
		row := []string{gpu.label()}
		for _, link := range gpu.Links {
			row = append(row, link.cell())
		}
		rows = append(rows, append(row, number(gpu.NUMA), gpu.NIC, formatCPUs(gpu.CPUs)))
	}
	rows[0] = append(rows[0], "NUMA", "NIC", "CPUs")
	return rows
}

func (g GPU) label() string { return "GPU" + cmp.Or(number(g.Index), "?") }

func (l Link) cell() string {
	var text string
	switch l.Path {
	case Self:
		return "-"
	case NVLink:
		text = "NV" + strconv.Itoa(l.NVLinks)
	case NVSwitch:
		text = "SW" + strconv.Itoa(l.NVLinks)
	case PCIe:
		text = "PCIe"
	default:
		return ""
	}
	if !l.Peer {
		text += "*"
	}
	return text
}

func number(n int) string {
	if n < 0 {
		return ""
	}
	return strconv.Itoa(n)
}

// writeTable shows an empty cell below the heading as a question mark.
func writeTable(out *strings.Builder, rows [][]string) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for i, row := range rows {
		for _, cell := range row {
			if i > 0 {
				cell = cmp.Or(cell, "?")
			}
			fmt.Fprint(table, "\t", cell)
		}
		fmt.Fprintln(table)
	}
	table.Flush()
}

func formatCPUs(cpus []int) string {
	var spans []string
	for first, last := 0, 0; first < len(cpus); first = last + 1 {
		for last = first; last+1 < len(cpus) && cpus[last+1] == cpus[last]+1; {
			last++
		}
		span := strconv.Itoa(cpus[first])
		if last > first {
			span += "-" + strconv.Itoa(cpus[last])
		}
		spans = append(spans, span)
	}
	return strings.Join(spans, ",")
}
