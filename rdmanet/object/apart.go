package object

import "slices"

// apart reports whether the types alone rule out that a referent of p overlaps
// another in a value of root's type, other than by repeating it.
func (p *plan) apart(root *plan) bool {
	if p.steps[0].form != formPointer || p.elem.item != nil { // slices and arrays can overlap in part
		return false
	}
	met := map[*plan]bool{}
	var meets func(*plan) bool
	meets = func(q *plan) bool {
		if q == nil || met[q] {
			return false
		}
		met[q] = true
		return slices.ContainsFunc(q.steps, func(s step) bool {
			r := s.plan
			switch s.form {
			case formInterface: // may hold anything
				return true
			case formArray:
				return meets(r)
			case formPointer, formSlice:
				return r != p && (r.elem.contains(p.elem) || p.elem.contains(r.elem)) || meets(r.elem)
			case formMap:
				return meets(r.key) || meets(r.elem)
			default:
				return false
			}
		})
	}
	return !meets(root)
}

// contains reports whether a value of p's type has memory that a reference to other's could lead to.
func (p *plan) contains(other *plan) bool {
	return p.base.convertsTo(other.base) || slices.ContainsFunc(p.base.fields, func(f field) bool { return f.plan.contains(other) })
}
