package main

import (
	"encoding/json"
	"io"
	"strconv"
	"strings"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/doctor"
)

// printable escapes whatever a terminal would act on, line ends included.
func printable(text string) string {
	var b strings.Builder
	for _, c := range text {
		if strconv.IsPrint(c) {
			b.WriteRune(c)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		}
	}
	return b.String()
}

func printJSON[T doctor.Report | probeResult](w io.Writer, document T) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	e.SetEscapeHTML(false)
	return e.Encode(document)
}
