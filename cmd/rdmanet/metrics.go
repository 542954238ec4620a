package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/go-rdma/rdma/internal/status"
)

var escapeLabel = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

func label(name, value string) string {
	return name + `="` + escapeLabel.Replace(printable(value)) + `"`
}

// printMetrics writes Prometheus's text format. With several, labels tell the processes apart.
func printMetrics(w io.Writer, processes []processStatus, several bool) error {
	var b strings.Builder
	for _, m := range status.Metrics() {
		kind := "gauge"
		if m.IsCounter() {
			kind = "counter"
		}
		fmt.Fprintf(&b, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", m.Name, m.Help, kind)
		for _, p := range processes {
			if p.Report == nil {
				continue
			}
			for _, sample := range m.Samples(&p.Totals) {
				var labels []string
				if several {
					labels = append(labels, label("pid", fmt.Sprint(p.PID)), label("program", p.Program))
				}
				for i, name := range m.Labels {
					labels = append(labels, label(name, sample.Labels[i]))
				}
				if b.WriteString(m.Name); len(labels) > 0 {
					fmt.Fprintf(&b, "{%s}", strings.Join(labels, ","))
				}
				fmt.Fprintln(&b, "", strconv.FormatFloat(sample.Value, 'f', -1, 64))
			}
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}
