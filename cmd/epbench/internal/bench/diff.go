package bench

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/epmesh/epmesh/cmd/epbench/internal/harness"
	"github.com/epmesh/epmesh/cmd/epbench/internal/usage"
)

// The findings of a Change.
const (
	Slower    = "slower"
	Faster    = "faster"
	Noise     = "within the noise"
	Tolerated = "within the threshold"
	Wrong     = "wrong result"
)

// Change is one setting in two reports.
type Change struct {
	Point
	Old     float64 `json:"old_us"`
	New     float64 `json:"new_us"`
	Percent float64 `json:"change_percent"`
	// NoisePercent is the slowdown at which the two 95% intervals would just part.
	NoisePercent float64 `json:"noise_percent"`
	Finding      string  `json:"finding"`
}

// DiffReport is the result of Diff.
type DiffReport struct {
	Header
	ThresholdPercent float64  `json:"threshold_percent"`
	Changes          []Change `json:"results"`
	Regressions      int      `json:"regressions"` // changes that are Slower or Wrong
	Notes            []string `json:"notes"`
}

// Diff compares the median rounds of the settings that two reports share. Both are of Run or both of Sweep.
// A change counts only if it is beyond both the noise and the threshold. All errors are bad input.
func Diff(oldPath, newPath string, thresholdPercent float64) (DiffReport, error) {
	report := DiffReport{Header: NewHeader("diff"), ThresholdPercent: thresholdPercent, Notes: []string{}}
	before, err := loadReport(oldPath)
	if err != nil {
		return report, usage.Errorf("%s: %w", oldPath, err)
	}
	after, err := loadReport(newPath)
	if err != nil {
		return report, usage.Errorf("%s: %w", newPath, err)
	}
	if before.Report != after.Report {
		return report, usage.Errorf("%s is a report of %s but %s is one of %s", oldPath, before.Report, newPath, after.Report)
	}

	for _, now := range after.Results {
		i := slices.IndexFunc(before.Results, func(m Measurement) bool { return slices.Equal(m.identity(), now.identity()) })
		if i < 0 {
			continue
		}
		if !before.Results[i].Verified {
			return report, usage.Errorf("%s: its results were wrong, so its times are no baseline", oldPath)
		}
		change := compare(&before.Results[i], &now, thresholdPercent)
		if report.Changes = append(report.Changes, change); change.Finding == Slower || change.Finding == Wrong {
			report.Regressions++
		}
		if change.Finding == Noise && change.Percent > thresholdPercent {
			report.Notes = append(report.Notes, fmt.Sprintf(
				"a slowdown of %.1f%% passes only because the reports are so noisy: make them with more --iters or --repeats", change.Percent))
		}
	}
	was, is := &before.Results[0], &after.Results[0]
	if len(report.Changes) == 0 {
		ours, theirs := was.identity(), is.identity()
		i := 0
		for ours[i] == theirs[i] {
			i++
		}
		return report, usage.Errorf("the reports have no setting in common: %s has %s %s but %s has %s",
			oldPath, ours[i].Name, ours[i].Value, newPath, theirs[i].Value)
	}
	for i, path := range []string{oldPath, newPath} {
		if left := len([]savedReport{before, after}[i].Results) - len(report.Changes); left > 0 {
			report.Notes = append(report.Notes, fmt.Sprintf("%s has %s that the other lacks", path, Count(left, "setting")))
		}
	}
	if was.DeviceName != is.DeviceName {
		report.Notes = append(report.Notes, fmt.Sprintf("the devices differ: %s, then %s", was.DeviceName, is.DeviceName))
	}
	return report, nil
}

func compare(old, now *Measurement, thresholdPercent float64) Change {
	ratio, noise := now.Round.P50/old.Round.P50, old.CI95.Spread()*now.CI95.Spread()
	c := Change{Point: now.Point(), Old: old.Round.P50, New: now.Round.P50, Percent: 100 * (ratio - 1), NoisePercent: 100 * (noise - 1)}
	switch {
	case !now.Verified:
		c.Finding = Wrong
	case max(ratio, 1/ratio) <= noise:
		c.Finding = Noise
	case c.Percent > thresholdPercent:
		c.Finding = Slower
	case -c.Percent > thresholdPercent:
		c.Finding = Faster
	default:
		c.Finding = Tolerated
	}
	return c
}

// identity is what two measurements must share to be compared. The seed is no part of it.
func (m *Measurement) identity() []harness.Setting {
	return append([]harness.Setting{
		harness.Flag("--device", m.Device), harness.Flag("--phased", m.Phased), harness.Flag("--ranks", m.Ranks),
		harness.Flag("--transport", m.Transport), harness.Flag("--workers", m.Workers), harness.Flag("--channels", m.Channels),
		harness.Flag("--window", m.Window), harness.Flag("--multiprocessors", m.Multiprocessors), harness.Flag("--threads", max(m.Threads, 1)),
	}, append(m.Options.Settings(), harness.Flag("--uneven", m.Uneven), harness.Flag("a --routing with the digest", m.RoutingDigest))...)
}

// savedReport is a report of Run or of Sweep, as a list of measurements.
type savedReport struct {
	Header
	Results []Measurement `json:"results"`
}

const maxReportBytes = 64 << 20

func loadReport(path string) (report savedReport, err error) {
	text, err := readText(path)
	if err != nil {
		return report, err
	}
	var header Header
	var syntax *json.SyntaxError
	switch err := json.Unmarshal(text, &header); {
	case len(bytes.TrimSpace(text)) == 0:
		return report, errors.New("the file is empty")
	case errors.As(err, &syntax):
		return report, fmt.Errorf("not one JSON object (line %d: %w): save the standard output of epbench run --json or sweep --json",
			1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
	case err != nil || header.Report == "":
		return report, errors.New(`not a report of epbench: it needs "report", a name, and "format_version", an integer`)
	case header.Report != "run" && header.Report != "sweep":
		return report, fmt.Errorf("a report of %s, but only those of run and sweep can be compared", header.Report)
	case header.Version != FormatVersion:
		return report, fmt.Errorf("its format_version is %d, but this epbench reads %d", header.Version, FormatVersion)
	case header.Report == "run":
		report = savedReport{header, make([]Measurement, 1)}
		err = json.Unmarshal(text, &report.Results[0])
		return report, cmp.Or(err, report.check())
	}
	err = json.Unmarshal(text, &report)
	return report, cmp.Or(err, report.check())
}

// readText takes UTF-8, and with a byte-order mark also UTF-16, which is what PowerShell's > writes.
func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the path
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxReportBytes))
	if len(text) == maxReportBytes {
		err = fmt.Errorf("over %d bytes, which no report is", maxReportBytes)
	}
	return text, err
}

func (r *savedReport) check() error {
	if len(r.Results) == 0 {
		return errors.New("it has no results")
	}
	for _, m := range r.Results {
		switch {
		case m.Device == harness.Simulator:
			return errors.New("its times are the simulator's, which say nothing of speed")
		case m.Round.P50 <= 0:
			return errors.New("round_us.p50 is missing or not positive")
		case m.CI95[0] <= 0 || m.CI95[1] < m.CI95[0]:
			return fmt.Errorf("ci95_us is missing or no interval: %v", m.CI95)
		}
	}
	return nil
}
