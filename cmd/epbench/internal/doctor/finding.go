package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Severity is how much a finding matters.
type Severity string

// The severities.
const (
	Failure   Severity = "failure"   // the job will not run, or is wrong
	Warning   Severity = "warning"   // it may be slow, or fail later
	Unchecked Severity = "unchecked" // the check could not be made
	OK        Severity = "ok"
)

var gravestFirst = []Severity{Failure, Warning, Unchecked, OK}

// Finding is what one check says of some ranks. Every failure and warning has a remedy.
type Finding struct {
	Check    string   `json:"check"`
	Severity Severity `json:"severity"`
	Text     string   `json:"text"`
	Remedy   string   `json:"remedy,omitempty"`
	Ranks    []int    `json:"ranks"`
	Hosts    []string `json:"hosts"`
}

// findings is what a check returns. Its methods each add one.
type findings []Finding

func (fs findings) add(severity Severity, remedy, format string, args ...any) findings {
	return append(fs, Finding{Severity: severity, Text: fmt.Sprintf(format, args...), Remedy: remedy})
}

// orPassed adds a finding that all is well, if there is no other.
func (fs findings) orPassed(format string, args ...any) findings {
	if len(fs) > 0 {
		return fs
	}
	return passed(format, args...)
}

// about names the ranks of the last finding.
func (fs findings) about(ranks ...int) findings {
	fs[len(fs)-1].Ranks = ranks
	return fs
}

func passed(format string, args ...any) findings { return findings{}.add(OK, "", format, args...) }
func unchecked(format string, args ...any) findings {
	return findings{}.add(Unchecked, "", format, args...)
}

func warning(remedy, format string, args ...any) findings {
	return findings{}.add(Warning, remedy, format, args...)
}

func failure(remedy, format string, args ...any) findings {
	return findings{}.add(Failure, remedy, format, args...)
}

// merge joins the findings that differ only in their ranks, and puts the gravest first.
func merge(all []Finding) (merged []Finding) {
	at := map[[4]string]int{}
	for _, f := range all {
		key := [4]string{f.Check, string(f.Severity), f.Text, f.Remedy}
		if i, seen := at[key]; seen {
			merged[i].Ranks = append(merged[i].Ranks, f.Ranks...)
			continue
		}
		f.Ranks = slices.Clone(f.Ranks)
		at[key], merged = len(merged), append(merged, f)
	}
	for i := range merged {
		merged[i].Ranks = distinct(merged[i].Ranks)
	}
	slices.SortStableFunc(merged, func(a, b Finding) int {
		return cmp.Compare(slices.Index(gravestFirst, a.Severity), slices.Index(gravestFirst, b.Severity))
	})
	return merged
}

// distinct sorts values, and drops the repeats.
func distinct[T cmp.Ordered](values []T) []T {
	slices.Sort(values)
	return slices.Compact(values)
}

func failedChecks(all []Finding) (checks []string) {
	for _, f := range all {
		if f.Severity == Failure && !slices.Contains(checks, f.Check) {
			checks = append(checks, f.Check)
		}
	}
	return checks
}

// NameRanks writes ascending ranks as "rank 3" or "ranks 0-7,9".
func NameRanks(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + ranges(ranks)
	}
	return "ranks " + ranges(ranks)
}

func ranges(ascending []int) string {
	var parts []string
	for len(ascending) > 0 {
		run := 1
		for run < len(ascending) && ascending[run] == ascending[0]+run {
			run++
		}
		part := strconv.Itoa(ascending[0])
		if run > 1 {
			part += "-" + strconv.Itoa(ascending[run-1])
		}
		parts, ascending = append(parts, part), ascending[run:]
	}
	return strings.Join(parts, ",")
}

// Some lists the first few of the words, and counts the rest.
func Some(words []string) string {
	const few = 4
	if len(words) <= few {
		return strings.Join(words, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(words[:few], ", "), len(words)-few)
}
