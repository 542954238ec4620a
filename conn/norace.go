//go:build !race

package conn

func raceRelease() {}
func raceAcquire() {}
