package trial

// Condition is a circumstance in which trials run. Between two hosts it applies
// on each.
type Condition string

// The conditions.
const (
	Default Condition = "default"
	OneProc Condition = "gomaxprocs1" // GOMAXPROCS=1
	OneCore Condition = "onecore"     // both processes on one core
	Hog     Condition = "hog"         // both processes and a busy loop on two cores
	Quota   Condition = "quota"       // both processes in one control group that has half a core
)

// Conditions lists them all.
func Conditions() []Condition { return []Condition{Default, OneProc, OneCore, Hog, Quota} }
