//go:build !linux

package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "rxe: the RDMA tests need Linux; `go test ./...` runs all the others")
	os.Exit(1)
}
