package verify

import (
	"encoding/xml"
	"fmt"
	"strconv"
	"strings"
)

type junitSuite struct {
	XMLName    xml.Name        `xml:"testsuite"`
	Name       string          `xml:"name,attr"`
	Tests      int             `xml:"tests,attr"`
	Failures   int             `xml:"failures,attr"`
	Errors     int             `xml:"errors,attr"`
	Time       string          `xml:"time,attr"`
	Properties []junitProperty `xml:"properties>property"`
	Cases      []junitCase     `xml:"testcase"`
}

type junitProperty struct {
	Name  string `xml:"name,attr"`
	Value string `xml:"value,attr"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	Time    string        `xml:"time,attr"`
	Failure *junitProblem `xml:"failure"`
	Error   *junitProblem `xml:"error"`
}

type junitProblem struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// JUnit returns what Run returned as JUnit XML. An error becomes one more test case, named "run".
func JUnit(report Report, runErr error) ([]byte, error) {
	const class = "epbench.verify"
	seconds := func(s float64) string { return fmt.Sprintf("%.3f", s) }
	suite, total := junitSuite{Name: class, Failures: report.Failed}, 0.0
	if report.Ranks > 0 {
		suite.Properties = []junitProperty{
			{"ranks", strconv.Itoa(report.Ranks)}, {"transport", report.Transport}, {"device", report.Device}, {"device_name", report.DeviceName},
		}
	}
	if l := report.Layer; l != nil {
		if l.Model != "" {
			suite.Properties = append(suite.Properties, junitProperty{"model", l.Model})
		}
		for _, setting := range l.Options.Settings() {
			if flag, ok := strings.CutPrefix(setting.Name, "--"); ok { // the others are phrases for messages
				suite.Properties = append(suite.Properties, junitProperty{strings.ReplaceAll(flag, "-", "_"), setting.Value})
			}
		}
	}
	for _, c := range report.Cases {
		one := junitCase{Name: c.Name, Class: class, Time: seconds(c.Seconds)}
		if !c.Verified {
			one.Failure = &junitProblem{c.Wrong, c.Wrong}
		}
		suite.Cases, total = append(suite.Cases, one), total+c.Seconds
	}
	if runErr != nil {
		suite.Errors = 1
		suite.Cases = append(suite.Cases, junitCase{Name: "run", Class: class, Time: seconds(0), Error: &junitProblem{runErr.Error(), runErr.Error()}})
	}
	suite.Tests, suite.Time = len(suite.Cases), seconds(total)
	text, err := xml.MarshalIndent(struct {
		XMLName xml.Name `xml:"testsuites"`
		Suite   junitSuite
	}{Suite: suite}, "", "  ")
	return fmt.Appendf(nil, "%s%s\n", xml.Header, text), err
}
