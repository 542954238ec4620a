// Package verdicts has a test for each outcome that the runner must judge.
package verdicts

import (
	"os"
	"testing"
	"time"

	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

func TestRDMAPass(t *testing.T) {
	t.Run("sub", func(t *testing.T) {
		if _, err := os.Stat("verdicts_test.go"); err != nil || os.Getenv(site.EnvRequired) == "" {
			t.Fatal("wrong directory or environment")
		}
	})
}

func TestRDMAFail(t *testing.T)   { t.Fatal("on purpose") }
func TestRDMASkip(t *testing.T)   { t.Skip("on purpose") }
func TestRDMAGuests(t *testing.T) { t.Skip(site.NeedsTwoGuests) }
func TestRDMAHang(*testing.T)     { time.Sleep(time.Minute) }
func TestPlain(t *testing.T)      { t.Fatal("not for the runner") }
